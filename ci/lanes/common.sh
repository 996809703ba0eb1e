# shellcheck shell=bash
# Every lane sources this. A lane sets up what it needs, and passes its arguments on to pytest.
set -euo pipefail
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../.."

# Ends a lane that this machine cannot run, with the status that ci/all-lanes takes for that and CI for a failure.
needs() {
	echo "needs $*" | tee "${LANE_EXCUSE:-/dev/null}" >&2
	exit 77
}

run_pytest() {
	# The flags are shell words, as in the Makefile.
	eval '.venv/bin/pytest "$@"' "${PYTEST_FLAGS-}"
}
