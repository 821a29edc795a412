"""What the property tests share."""

from hypothesis import HealthCheck, Phase, settings


def seeded(examples):
    """Settings of a property test that draws the same examples each time."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
        phases=[Phase.generate],  # shrinking one failure would take longer than the whole suite
    )
