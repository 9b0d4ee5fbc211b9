"""Each kind of transposition, before and after."""

from bharal import gep

language = gep.Language("+-*/Q", "ab", head=4, genes=3)
before = gep.Program.from_karva(language, "*a-*abbab -QQ/aaabb Q+abababb")
[stream] = gep.random_streams(seed=1, count=1)

for name, transpose in {
    "IS": lambda genes: gep.is_transposition(genes, language.head, stream),
    "RIS": lambda genes: gep.ris_transposition(genes, language.head, stream),
    "gene": lambda genes: gep.gene_transposition(genes, stream),
}.items():
    genes = before.chromosome.copy()
    while (genes == before.chromosome).all():
        transpose(genes)
    print(f"{name} transposition\n  {before}\n  {gep.Program(language, genes)}")
