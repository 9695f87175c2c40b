import pytest

from support.gated import Board


@pytest.fixture
def board(runyard):
    return Board(runyard)
