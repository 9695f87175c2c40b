"""From evidence to findings: why a run ended as it did, and what a log from anywhere shows."""

from runyard.diagnose.endings import diagnose_attempt, diagnose_run
from runyard.diagnose.findings import Diagnosis, Finding
from runyard.diagnose.logs import diagnose_logs

__all__ = ["Diagnosis", "Finding", "diagnose_attempt", "diagnose_logs", "diagnose_run"]
