"""Textbook laws of geometry, mechanics, optics and circuits, deeply nested. All are tuned on."""

# ruff: noqa: E501

A, B, C = (1, 5), (1, 3), (1, 2)
TURN = (0, 6)

LAWS = {
    "haversine": ("r*(sin(u/2)**2 + cos(p)*sin(w/2)**2)", {"r": A, "u": B, "p": (0, 1.2), "w": B}),
    "projectile": ("x*sin(a)/cos(a) - g*x**2/(2*v**2*cos(a)**2)", {"x": B, "a": (0.2, 1.2), "g": B, "v": (3, 6)}),
    "range": ("v**2*sin(2*a)/g", {"v": A, "a": B, "g": A}),
    "piston": ("r*cos(a) + sqrt(l**2 - r**2*sin(a)**2)", {"r": C, "a": TURN, "l": (3, 6)}),
    "series circuit": ("V/sqrt(R**2 + (w*L - 1/(w*C))**2)", {"V": A, "R": B, "w": C, "L": C, "C": C}),
    "forced oscillator": ("F/(m*sqrt((a**2 - w**2)**2 + b**2*w**2))", {"F": A, "m": A, "a": B, "w": B, "b": B}),
    "damped wave": ("A*exp(-b*t)*cos(w*t)", {"A": A, "b": (0.1, 1), "t": B, "w": B}),
    "travelling wave": ("A*sin(k*x - w*t)", {"A": A, "k": C, "x": B, "w": C, "t": B}),
    "Malus": ("I*cos(a - b)**2", {"I": A, "a": B, "b": B}),
    "Airy": ("I/(1 + F*sin(d/2)**2)", {"I": A, "F": A, "d": TURN}),
    "single slit": ("I*(sin(a*k)/(a*k))**2", {"I": A, "a": B, "k": C}),
    "ring field": ("q*z/(e*(z**2 + r**2)**1.5)", {"q": A, "z": A, "e": A, "r": A}),
    "disc field": ("s/(2*e)*(1 - z/sqrt(z**2 + r**2))", {"s": A, "e": A, "z": A, "r": A}),
    "Morse": ("D*(1 - exp(-a*(r - s)))**2", {"D": A, "a": C, "r": B, "s": C}),
    "Lennard-Jones": ("4*e*((s/r)**12 - (s/r)**6)", {"e": A, "s": (1, 1.3), "r": (1.2, 2)}),
    "Fermi": ("g/(exp((E - m)/(k*T)) + 1)", {"g": A, "E": A, "m": A, "k": C, "T": C}),
    "Einstein solid": ("3*N*(h/T)**2*exp(h/T)/(exp(h/T) - 1)**2", {"N": A, "h": A, "T": B}),
    "charging": ("V*(1 - exp(-t/(R*C)))", {"V": A, "t": A, "R": B, "C": B}),
    "rocket": ("u*log(1 + f/m) - g*t", {"u": A, "f": A, "m": B, "g": C, "t": C}),
    "hypotenuse in space": ("k*sqrt((a - b)**2 + c**2 + d**2)", {"k": A, "a": A, "b": A, "c": A, "d": A}),
    "Heron": ("sqrt(4*a**2*b**2 - (a**2 + b**2 - c**2)**2)/4", {"a": (3, 5), "b": (3, 5), "c": (3, 5)}),
    "von Mises": ("sqrt(a**2 - a*b + b**2 + 3*t**2)", {"a": A, "b": A, "t": A}),
    "Mohr": ("(a + b)/2 + (a - b)/2*cos(2*q) + t*sin(2*q)", {"a": A, "b": A, "q": B, "t": A}),
    "incline": ("g*(m*sin(a) - u*m*cos(a) - M)/(m + M)", {"g": A, "m": A, "a": (0.1, 1.4), "u": (0.1, 1), "M": A}),
    "collision": ("((m - M)*u + 2*M*v)/(m + M)", {"m": A, "M": A, "u": A, "v": A}),
    "Thevenin": ("V**2*R/(R + r)**2", {"V": A, "R": A, "r": A}),
    "pipe wall": ("2*3.141592653589793*k*L*(T - S)/log(b/a)", {"k": A, "L": A, "T": (4, 8), "S": B, "b": (3, 6), "a": C}),
    "Ackeret": ("4*a*q/sqrt((v/c)**2 - 1)", {"a": A, "q": A, "v": (3, 6), "c": C}),
    "water wave": ("sqrt(g*k*tanh(k*h))", {"g": A, "k": (0.2, 2), "h": (0.2, 2)}),
    "Rabi": ("w**2/(w**2 + d**2)*sin(t*sqrt(w**2 + d**2)/2)**2", {"w": C, "d": C, "t": B}),
    "Lorentzian": ("A*g/((w - c)**2 + g**2/4)", {"A": A, "g": B, "w": A, "c": A}),
    "heat kernel": ("M/sqrt(D*t)*exp(-x**2/(4*D*t))", {"M": A, "D": B, "t": B, "x": A}),
    "cone": ("3.141592653589793*r*(r + sqrt(r**2 + h**2))", {"r": A, "h": A}),
    "two phasors": ("sqrt(a**2 + b**2 + 2*a*b*cos(p))", {"a": A, "b": A, "p": TURN}),
    "banked curve": ("sqrt(r*g*(sin(a) + u*cos(a))/(cos(a) - u*sin(a)))", {"r": A, "g": A, "a": (0.1, 0.7), "u": (0.1, 0.8)}),
    "Yukawa and Coulomb": ("q/r - g**2*exp(-m*r)/r", {"q": B, "r": (0.5, 2), "g": B, "m": C}),
    "mixed": ("a*sin(b*c)/(1 + d) + log(e + f)", {"a": B, "b": B, "c": B, "d": B, "e": B, "f": B}),
}  # fmt: skip
