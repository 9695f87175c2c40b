"""A job that does nothing, for Hydra's multirun."""

import hydra


@hydra.main(version_base=None)
def main(config: object) -> None:
    pass


if __name__ == "__main__":
    main()
