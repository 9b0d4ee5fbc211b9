"""Published worked examples of GEP.

Ferreira (2001) is Complex Systems 13(2):87-129. Positions count from 0, and spans are half-open.
"""

# A chromosome, its gene length, the last coding position of each gene, and each gene's formula.
DECODING = [
    # Ferreira (2001)
    ("Q*+-abcd", 8, [7], ["sqrt(((a+b)*(c-d)))"]),
    # Ferreira (2001)
    ("+Q-/b*aaQbaabaabbaaab", 21, [10], ["(sqrt((a/a))+(b-(sqrt(a)*b)))"]),
    # Ferreira (2001)
    ("+Q-/b*aaQ+aabaabbaaab", 21, [12], ["(sqrt((a/a))+(b-(sqrt(a)*(a+b))))"]),
    # Ferreira (2001)
    ("+Q-/b*+*Qbaabaabbaaab", 21, [14], ["(sqrt(((a+a)/(b*a)))+(b-(sqrt(a)*b)))"]),
    # Ferreira (2001)
    ("+Q-/baaaQbaabaabbaaab", 21, [7], ["(sqrt((a/a))+(b-a))"]),
    # Ferreira (2001)
    (
        "-b*babbab*Qb+abbba-*Qabbaba",
        9,
        [4, 5, 5],
        ["(b-(b*a))", "(sqrt((a+b))*b)", "((a*b)-sqrt(b))"],
    ),
    # gene-expression-programming.com
    (
        "*Q-b/abbbaaba/aQb-bbbaabaa*Q-/b*abbbbaa",
        13,
        [7, 3, 9],
        ["(sqrt(b)*((b/b)-a))", "(a/sqrt(b))", "(sqrt((a/b))*(b-(b*b)))"],
    ),
    # gepsoft.com
    (
        "QaQ+-Qbbaaaba+Q+ab+abababa*-**b+aabbaba",
        13,
        [1, 7, 10],
        ["sqrt(a)", "(sqrt(a)+(b+(a+b)))", "(((a*b)-b)*((b+a)*a))"],
    ),
]

# The head length, before, the changes as (gene, position, symbol), and after.
MUTATION = [
    # Ferreira (2001)
    (
        4,
        "-+-+abaaa/bb/ababb*Q*+aaaba",
        [(0, 0, "Q"), (1, 3, "Q"), (2, 1, "b")],
        "Q+-+abaaa/bbQababb*b*+aaaba",
    ),
]

# The head length, before, (source gene, start, stop, target gene, position), and after.
IS_TRANSPOSITION = [
    # Ferreira (2001)
    (
        10,
        "*-+*a-+a*bbabbaabababQ**+abQbb*aabbaaaabba",
        (1, 12, 15, 0, 6),
        "*-+*a-bba+babbaabababQ**+abQbb*aabbaaaabba",
    ),
    # gene-expression-programming.com
    (
        6,
        "+*+-Q/baaaabbQ+aa*abaaaaba*+-a/-aabbbba",
        (2, 3, 6, 1, 2),
        "+*+-Q/baaaabbQ+a/-abaaaaba*+-a/-aabbbba",
    ),
    # gepsoft.com
    (
        7,
        "/cQQ*b+bccabdaaQb/Qdd-dcbdbadd-*dQc+bccaabaad",
        (2, 3, 6, 1, 2),
        "/cQQ*b+bccabdaaQbQc+/Qdcbdbadd-*dQc+bccaabaad",
    ),
]

# As above.
RIS_TRANSPOSITION = [
    # Ferreira (2001)
    (
        10,
        "-ba*+-+-Q/abababbbaaaQ*b/+bbabbaaaaaaaabbb",
        (1, 4, 7, 1, 0),
        "-ba*+-+-Q/abababbbaaa+bbQ*b/+bbaaaaaaaabbb",
    ),
    # gene-expression-programming.com
    (
        6,
        "*Q/+b*bababaaQ*aQ*QaaababaQa*/+abbbaaab",
        (0, 2, 5, 0, 0),
        "/+b*Q/bababaaQ*aQ*QaaababaQa*/+abbbaaab",
    ),
    # gene-expression-programming.com
    (
        8,
        "*-bQ/++/babbabbba//Q*baa+bbbabbbbb",
        (0, 3, 6, 0, 0),
        "Q/+*-bQ/babbabbba//Q*baa+bbbabbbbb",
    ),
    # gepsoft.com
    (
        7,
        "*a/cadQcabcdaca*aQb/ccccbbaaca/*c-Qd+abccdabb",
        (2, 3, 5, 2, 0),
        "*a/cadQcabcdaca*aQb/ccccbbaaca-Q/*c-Qabccdabb",
    ),
]

# The head length, before, (gene, start, stop), and after.
INVERSION = [
    # gene-expression-programming.com
    (
        6,
        "/+aQ*aaabaaab/aa/baaababab-Q++aQababaab",
        (0, 2, 5),
        "/+*Qaaaabaaab/aa/baaababab-Q++aQababaab",
    ),
    # gepsoft.com
    (
        7,
        "-/Qbaadcdbadbdc-cbd+Qdbaabdacd+QbddQ-ddabdbbb",
        (0, 1, 4),
        "-bQ/aadcdbadbdc-cbd+Qdbaabdacd+QbddQ-ddabdbbb",
    ),
]

# The head length, before, the gene that moves, and after.
GENE_TRANSPOSITION = [
    # Ferreira (2001)
    (4, "*a-*abbab-QQ/aaabbQ+abababb", 1, "-QQ/aaabb*a-*abbabQ+abababb"),
    # gene-expression-programming.com
    (6, "-ab+a-babaaaaQ+bab/babbbba*-*Q*-abbabab", 2, "*-*Q*-abbabab-ab+a-babaaaaQ+bab/babbbba"),
    # gene-expression-programming.com
    (6, "/+Qa*bbaaabaa*a*/Qbbbbbabb/Q-aabbaaabbb", 2, "/Q-aabbaaabbb/+Qa*bbaaabaa*a*/Qbbbbbabb"),
]

# The head length, the parents, the span, and the children: one-point, two-point, gene.
RECOMBINATION = [
    # Ferreira (2001)
    (
        4,
        ("-b+Qbbabb/aQbbbaab", "/-a/ababb-ba-abaaa"),
        (3, 18),
        ("-b+/ababb-ba-abaaa", "/-aQbbabb/aQbbbaab"),
    ),
    # Ferreira (2001)
    (
        5,
        ("+*a*bbcccac*baQ*acabab", "*cbb+cccbcc++**bacbaab"),
        (7, 14),
        ("+*a*bbccbcc++*Q*acabab", "*cbb+ccccac*ba*bacbaab"),
    ),
    # Ferreira (2001)
    (
        4,
        ("/aa-abaaa/a*bbaaab/Q*+aaaab", "/-*/abbabQ+aQbabaa-Q/Qbaaba"),
        (9, 18),
        ("/aa-abaaaQ+aQbabaa/Q*+aaaab", "/-*/abbab/a*bbaaab-Q/Qbaaba"),
    ),
]

# Chromosomes of two genes, with head 3 and linked by OR, and their hits on Majority(a, b, c).
# From Ferreira's book (2006), figure 3.3.
MAJORITY = {
    "NaObaacOAbbcca": 4,
    "AaNcbbaNcOaacc": 2,
    "OONcbbbNcbcbca": 4,
    "ANNcaacNcObaab": 2,
    "AbObcbcOAacaac": 6,
    "AcNbcbbAONbbcc": 4,
    "NAcbcacNbOaaba": 2,
    "NbNbbaaAacbacb": 3,
    "NAAaccaONacbbb": 4,
    "AAaccacNcaabab": 4,
}

# Cases, and the fitness of chromosomes of three genes, with head 6, in a selection range of 100.
# From gene-expression-programming.com.
RANGE_CASES = [
    (2.455, 59.6034),
    (-9.4326, 7156.65),
    (-6.6773, 1728.13),
    (1.2794, 7.68979),
    (-3.8569, 174.931),
    (1.5304, 12.9425),
    (-6.0212, 1126.35),
    (3.0407, 125.886),
    (5.9687, 1523.4),
    (-2.2792, 18.0611),
]
RANGE_FITNESS = {
    "/-*aaaaaaaaaa-//+*+aaaaaaa-+/+aaaaaaaaa": 301.4673,
    "+-*/*+aaaaaaa+//*/-aaaaaaa-/-/a*aaaaaaa": 325.2932,
    "++***-aaaaaaa-++*-*aaaaaaa+a-+-*aaaaaaa": 355.1831,
    "+/++-aaaaaaaa*--aa+aaaaaaa--+/a/aaaaaaa": 0.0,
    "-+*a+*aaaaaaa/a/-+aaaaaaaa+//-/*aaaaaaa": 0.0,
    "*a+*/*aaaaaaa*-/-+*aaaaaaa-++a/*aaaaaaa": 495.0576,
    "/**a-aaaaaaaa++-++-aaaaaaa-**aaaaaaaaaa": 310.66,
    "+-a*+aaaaaaaa/a**/aaaaaaaa*-aa+*aaaaaaa": 305.9758,
    "*-//--aaaaaaa***-+/aaaaaaa-*-/*-aaaaaaa": 319.8896,
    "*-/-+/aaaaaaa+***-+aaaaaaa*+/***aaaaaaa": 388.208,
    "*-/*a-aaaaaaa/+/a+*aaaaaaa*-*-*/aaaaaaa": 305.0682,
    "*a/aa-aaaaaaa-*+a++aaaaaaa+a-*/*aaaaaaa": 350.4328,
    "-a//+aaaaaaaa-*a-a/aaaaaaa*/+/aaaaaaaaa": 296.7862,
    "*-//*aaaaaaaa++*+++aaaaaaa-*++/+aaaaaaa": 329.8608,
}

# Ferreira (2001), table 5: a chromosome with head 15 on the inputs cbau123, and its truth table.
RULE = "X3RRMIMODIAIAAI3cauuc313bub2uc33ca12u233c22bcb"
RULE_TABLE = (
    "0000010100000000010101010000010100000101000000000101010100000101"
    "0101010111111111010101011111111101010101111111110101010111111111"
)
