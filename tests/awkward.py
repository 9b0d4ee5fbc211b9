"""A table that is now read and split differently than for checkpoints of format version 1."""

from pathlib import Path


def write(path):
    lines = ["patient_id,dose,share,heat,kind,town,grade,y"]
    for row in [*range(80), *range(0, 40, 2)]:
        dose, percent = 1 + row * 37 % 41 / 10, row * 13 % 90 + 5
        kind = ["Worn", "worn", "new", "AA", "Aa", "1.0", "1"][row % 7]
        y = 3 * dose + percent / 10 + 4 * (kind == "new") + row * 7 % 11 / 100
        grade = "high" if dose > 3 and percent > 30 else "low"
        measurements = f"{row % 9 + 1},{dose:.1f},{percent}%,{20 + row % 3} C"
        lines.append(f"{measurements},{kind},t{row % 25},{grade},{y:.2f}")
    lines.insert(4, "3,5.0,50%,21 C,new,t1,high,")
    Path(path).write_text("\n".join(lines) + "\n")
