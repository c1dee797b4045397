import pytest
import scripted


@pytest.fixture
def world():
    made = []
    yield lambda size, **options: made.append(scripted.World(size, **options)) or made[-1]
    for each in made:
        each.close()
