"""The released path of `ddlbench.core.schedules`."""

from ddlbench.core.schedules import Op, Rule, one_f_one_b

__all__ = ["Op", "Rule", "one_f_one_b"]
