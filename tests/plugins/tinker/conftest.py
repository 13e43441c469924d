import pytest

pytestmark = pytest.mark.skyrl
