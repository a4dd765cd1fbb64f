"""A suite is a module whose ``cases(videos, references)`` makes cases. List a new one here."""

from benchmarks.suites import one_core, steady_state, whole_job

SUITES = (one_core.cases, whole_job.cases, steady_state.cases)
