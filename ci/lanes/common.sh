# shellcheck shell=bash
# Every lane sources this. A lane sets up what it needs, and passes its arguments on to pytest.
set -euo pipefail
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../.."

# Ends a lane that this machine cannot run, with the status that ci/all-lanes takes for that and CI for a failure.
needs() {
	echo "needs $*" | tee "${LANE_EXCUSE:-/dev/null}" >&2
	exit 77
}

# A lane whose tests were skipped for want of a tool has not passed.
check_skips() {
	local lacking
	lacking=$(python3 ci/skips.py "$@")
	[[ ! $lacking ]] || needs "$lacking"
}

run_pytest() {
	local words results=build/lanes/${0##*/}.xml
	# The flags are shell words, as in the Makefile.
	eval "words=(--junitxml=\$results \"\$@\" ${PYTEST_FLAGS-})"
	.venv/bin/pytest "${words[@]}"
	# The last --junitxml is the one that pytest has written.
	results=$(printf '%s\n' "${words[@]}" | sed -En '/^--junit-?xml$/{n;p;d}; s/^--junit-?xml=//p' | tail -n 1)
	check_skips "$results"
}
