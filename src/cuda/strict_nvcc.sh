#!/usr/bin/env bash
# Runs an nvcc command, and fails if the assembler serialises wgmma, or spills a register in any
# kernel but the general ones. Either costs speed, and is only mentioned in passing.
report=$("$@" -Xptxas=--warn-on-spills 2>&1)
status=$?
[[ -z $report ]] || echo "$report" >&2
if grep -vE 'spilled.*General' <<<"$report" | grep -E 'spilled|Potential Performance Loss' >/dev/null; then
  echo "error: a kernel spills registers or has serialised wgmma instructions" >&2
  exit 1
fi
exit $status
