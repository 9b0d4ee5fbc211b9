"""Thirty textbook laws from outside physics, with real constants and ranges.

A range with a third entry is drawn evenly in its logarithm. The laws at even indices were used for
tuning, and those at odd indices were set aside.
"""

# ruff: noqa: E501

LOG = "log"

LAWS = {
    # Chemistry
    "Arrhenius": ("3.1e7*exp(-6250/T)", {"T": (290, 420)}),
    "Antoine": ("exp(18.3036 - 3816.44/(T - 46.13))", {"T": (284, 441)}),
    "van der Waals": ("0.08314*T/(V - 0.0427) - 3.64/V**2", {"T": (310, 600), "V": (0.1, 2, LOG)}),
    "Nernst": ("1.1 - 4.309e-5*T*log(a/b)", {"T": (273, 370), "a": (1e-3, 1, LOG), "b": (1e-3, 1, LOG)}),
    "competitive Langmuir": ("4.2*p/(1 + 1.4*p + 0.35*q)", {"p": (0.05, 10, LOG), "q": (0.05, 10, LOG)}),
    "Debye-Hückel": ("-0.509*z**2*sqrt(s)/(1 + 1.31*sqrt(s))", {"z": (1, 3), "s": (1e-3, 0.5, LOG)}),
    "second-order decay": ("c/(1 + 0.054*c*t)", {"c": (0.1, 2), "t": (0, 120)}),
    "Freundlich": ("12.6*m*c**0.42", {"m": (0.5, 5), "c": (0.1, 100, LOG)}),
    # Biology
    "Hill": ("p**2.8/(26**2.8 + p**2.8)", {"p": (2, 100)}),
    "competitive inhibition": ("8.5*s/(0.32*(1 + i/1.7) + s)", {"s": (0.05, 10, LOG), "i": (0, 8)}),
    "Haldane": ("0.48*s/(12 + s + s**2/210)", {"s": (1, 800, LOG)}),
    "Du Bois": ("0.007184*w**0.425*h**0.725", {"w": (10, 130), "h": (80, 200)}),
    "logistic growth": ("665/(1 + 68*exp(-0.54*t))", {"t": (0, 18)}),
    "Gompertz": ("3100*exp(-5.2*exp(-0.11*t))", {"t": (0, 50)}),
    "Bateman": ("0.031*dose*(exp(-0.17*t) - exp(-1.3*t))", {"dose": (50, 500), "t": (0.1, 16)}),
    "Ricker": ("4.7*s*exp(-0.0021*s)", {"s": (20, 2000)}),
    # Engineering
    "Dittus-Boelter": ("0.023*Re**0.8*Pr**0.4", {"Re": (1e4, 1e6, LOG), "Pr": (0.7, 160, LOG)}),
    "Manning": ("R**(2/3)*sqrt(s)/n", {"R": (0.1, 5), "s": (1e-4, 0.02, LOG), "n": (0.011, 0.06)}),
    "Ranz-Marshall": ("2 + 0.6*sqrt(Re)*Pr**(1/3)", {"Re": (1, 200, LOG), "Pr": (0.6, 250, LOG)}),
    "Sutherland": ("1.458e-6*T**1.5/(T + 110.4)", {"T": (100, 1900)}),
    "Ergun": ("0.15*u*(1 - f)**2/(f**3*d**2) + 1750*u**2*(1 - f)/(f**3*d)", {"u": (0.005, 0.05), "f": (0.35, 0.55), "d": (1e-3, 5e-3)}),
    "Shockley": ("2.5e-9*(exp(6630*V/T) - 1)", {"V": (0.45, 0.65), "T": (290, 330)}),
    "low-pass gain": ("1/sqrt(1 + (6.2832*f*R*C)**2)", {"f": (10, 1e4, LOG), "R": (1e3, 1e4), "C": (1e-8, 1e-6, LOG)}),
    "heat loss": ("7.5*A*(T - 293) + 4.82e-8*A*(T**4 - 293**4)", {"A": (0.1, 2), "T": (300, 900)}),
    # Finance
    "compound interest": ("P*(1 + r)**n", {"P": (1e3, 1e5, LOG), "r": (0.01, 0.12), "n": (1, 30)}),
    "Gordon growth": ("D*(1 + g)/(r - g)", {"D": (0.5, 6), "g": (0, 0.05), "r": (0.07, 0.14)}),
    "order quantity": ("sqrt(2*D*K/h)", {"D": (100, 1e5, LOG), "K": (10, 500), "h": (0.5, 20)}),
    "Cobb-Douglas": ("1.01*L**0.75*K**0.25*exp(0.015*t)", {"L": (100, 200), "K": (100, 430), "t": (0, 40)}),
    "portfolio risk": ("sqrt(0.36*a**2 + 0.16*b**2 + 0.48*rho*a*b)", {"a": (0.1, 0.4), "b": (0.03, 0.2), "rho": (-0.5, 0.9)}),
    "forward price": ("S*exp((r - q)*t)", {"S": (20, 500), "r": (0, 0.1), "q": (0, 0.05), "t": (0.25, 10)}),
}  # fmt: skip
