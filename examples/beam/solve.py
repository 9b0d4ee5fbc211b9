"""A stand-in for a structural solver: it reads beam.inp, prints a log, and writes stress.out."""

from pathlib import Path

inputs = dict(line.split() for line in Path("beam.inp").read_text().splitlines())
width, height, span, load = (float(inputs[key]) for key in ("WIDTH", "HEIGHT", "SPAN", "LOAD"))
print("Cantilever of steel, solved.")
print(f"MASS = {7.85e-6 * width * height * span:.8E} kg")
Path("stress.out").write_text(f"Largest stress: {6 * load * span / (width * height**2):.6f} MPa\n")
