import pytest

pytestmark = pytest.mark.ends
