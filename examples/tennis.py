"""Classical GABIL learns when to play tennis from the outlook and the wind."""

from bharal import gabil

days = {
    "outlook": ["sunny", "sunny", "cloudy", "cloudy", "rain", "rain"],
    "wind": ["weak", "strong", "weak", "strong", "weak", "strong"],
}
play = ["yes", "no", "yes", "yes", "no", "no"]

rules, result = gabil.learn(days, play, p=50, m=0.1, drop_rate=0.05)
print(f"fitness {result.fun} with the bits {''.join(map(str, result.x))}")
print(rules)
