"""How often `compare`'s nominal 95% intervals hold the truth, on simulated scores in three envs."""

import numpy as np

from rollbook.analysis import statistics

TRIALS, POPULATION = 1000, 1_000_000
CENTRES, SCALES, GAIN = np.array([[0], [0.25], [0.5]]), np.array([[0.1], [0.2], [0.3]]), 0.1
SHAPES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: rng.lognormal(0, 0.75, size),
    "1 in 10 fail": lambda rng, size: rng.normal(2 * (rng.random(size) > 0.1), 0.02),
    "3 in 10 fail": lambda rng, size: rng.normal(2 * (rng.random(size) > 0.3), 0.3),
}


def coverage(shape, runs):
    rng = np.random.default_rng(0)

    def draw(count):
        return CENTRES + SCALES * shape(rng, (len(CENTRES), count))

    everyone, covered = draw(POPULATION), []
    middle = np.sort(everyone, axis=None).reshape(4, -1)[1:3]
    truths = everyone[0].mean(), middle.mean(), np.mean(draw(POPULATION) + GAIN > everyone)
    for _ in range(TRIALS):
        better, scores = list(draw(runs) + GAIN), list(draw(runs))
        estimates = (
            statistics.mean(scores[0]),
            statistics.interquartile_mean(scores),
            statistics.probability_of_improvement(better, scores),
        )
        pairs = zip(estimates, truths, strict=True)
        covered.append([e.low is not None and e.low <= t <= e.high for e, t in pairs])
    return np.mean(covered, axis=0)


if __name__ == "__main__":
    print("| Scores | Mean | IQM | Probability of improvement |\n|---|---|---|---|")
    for name, shape in SHAPES.items():
        columns = np.transpose([coverage(shape, runs) for runs in (3, 5, 10)])
        cells = [" / ".join(f"{100 * share:.0f}" for share in column) for column in columns]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
