"""The names under which the In-place tab finds its data in an event file."""

PLUGIN_NAME = "inplace"
# The report's JSON, compressed with zlib: TensorBoard checksums each byte in pure Python.
REPORT_TAG = "inplace/report"
# TensorBoard drops a record that is cut short without a word. This tiny one goes ahead of each report, so the tab
# can tell that a report is missing.
ANNOUNCEMENT_TAG = "inplace/report_follows"
