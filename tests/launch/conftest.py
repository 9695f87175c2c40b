import pytest

from gated import Board


@pytest.fixture
def board(runyard):
    return Board(runyard)
