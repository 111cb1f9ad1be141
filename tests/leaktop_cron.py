"""The schedd cron job of contrib/htcondor, set up in the lab."""

from tests.support import ROOT


def cron_settings():
    text = (ROOT / "contrib" / "htcondor" / "50-leaktop.conf").read_text().replace("/run/", "/pool/work/")
    knobs = [line for line in text.splitlines() if not line.startswith("#")]
    return [*knobs, "SCHEDD_CRON_LEAKTOP_PERIOD=1s", "SCHEDD_INTERVAL=1", "SCHEDD_MIN_INTERVAL=1"]


def ad_path(lab):
    return lab.directory / "root" / "pool" / "work" / "leaktop-schedd.ad"


def shown_in_pool(lab):
    columns = ("LeaktopVerdict", "LeaktopBytesPerHour", "LeaktopTopFunction")
    return lab.schedd("run", "condor_status", "-schedd", "-af", *columns).strip()
