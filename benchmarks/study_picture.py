"""Draws the README's picture, from the paired differences in docs/results/study.md.

python benchmarks/study_picture.py
"""

from pathlib import Path

from calm_jax._store.plots import figure
from calm_jax.answers.stats.intervals import Estimate
from calm_jax.study.plots import draw_differences

PICTURE = Path(__file__).parent.parent / "docs" / "results" / "study.png"
POINTS = {
    "Short answers: SmolLM2 adds two numbers": {
        "8-bit weights, where dense ones do not fit": (51.5, 44.6, 58.4),
        "8-bit weights, where dense ones barely fit": (-1.5, -5.6, 2.6),
        "8-bit weights, where everything fits": (-1.0, -5.0, 3.0),
        "4-bit weights, where everything fits": (-5.8, -10.9, -0.6),
        "A quantized cache, against an exact one": (1.5, -3.1, 6.0),
    },
    "Long attempts: a tiny model multiplies step by step": {
        "21 attempts, against one greedy attempt": (33.0, 25.9, 39.6),
        "A quantized cache, against an exact one": (-3.5, -7.6, 0.6),
        "The same for a block decoder": (0.5, -1.2, 2.3),
        "Pruning, against whole attempts": (1.0, -2.2, 4.2),
        "A block decoder, against the token model": (-35.4, -43.3, -26.9),
    },
}


def main() -> None:
    with figure(PICTURE, height=2.3, rows=len(POINTS), width=8) as panels:
        for axes, (title, lines) in zip(panels, POINTS.items(), strict=True):
            rates = {name: Estimate(*(x / 100 for x in points)) for name, points in lines.items()}
            draw_differences(rates, axes)
            axes.set_title(title, fontsize=10, loc="left")
            axes.set_xlim(-50, 65)
            axes.label_outer()
        answer = "Compression gained only where the dense model did not fit"
        panels[0].figure.suptitle(answer, fontweight="bold")


if __name__ == "__main__":
    main()
