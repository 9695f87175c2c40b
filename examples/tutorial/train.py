"""Tells two noisy clouds of points apart with logistic regression. It needs only Python."""

import argparse
import json
import math
import random

Points = list[tuple[list[float], int]]
FEATURES = 20


def make_points(count: int, generator: random.Random) -> Points:
    labels = [generator.randrange(2) for _ in range(count)]
    return [([generator.gauss(0.5 * label - 0.25, 1) for _ in range(FEATURES)], label) for label in labels]


def predict(weights: list[float], point: list[float]) -> float:
    score = sum(weight * value for weight, value in zip(weights, point, strict=True))
    return 1 / (1 + math.exp(-max(-30, min(30, score))))


def evaluate(weights: list[float], points: Points) -> tuple[float, float]:
    """The loss and the accuracy."""
    chances = [abs(1 - label - predict(weights, point)) for point, label in points]
    return -sum(map(math.log, chances)) / len(points), sum(chance > 0.5 for chance in chances) / len(points)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()

    generator = random.Random(options.seed)
    train, valid = make_points(200, generator), make_points(500, generator)
    weights = [0.0] * FEATURES
    for epoch in range(1, options.epochs + 1):
        for point, label in train:
            error = predict(weights, point) - label
            weights = [
                weight - options.lr * error * value for weight, value in zip(weights, point, strict=True)
            ]
        loss, accuracy = evaluate(weights, valid)
        print(f"epoch {epoch}: val loss {loss:.4f}, val accuracy {accuracy:.3f}")
    with open("weights.json", "w") as file:
        json.dump(weights, file)


if __name__ == "__main__":
    main()
