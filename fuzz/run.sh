#!/bin/sh
# Runs every fuzz target of the module, and the long forms of the tests here and in capi,
# for about DURATION in all, not counting builds. It goes on after a finding.
#
# Usage: fuzz/run.sh DURATION    (such as 90s, 30m or 2h)
set -eu
cd "$(dirname "$0")/.."

number=${1:-}
number=${number%[smh]}
case $number in '' | 0* | *[!0-9]*)
	echo "usage: $0 DURATION (such as 90s, 30m or 2h)" >&2
	exit 2
	;;
esac
case $1 in
*h) seconds=$((number * 3600)) ;;
*m) seconds=$((number * 60)) ;;
*) seconds=$number ;;
esac

failed=0
run() {
	echo "== go test $*"
	go test -timeout 0 "$@" || failed=1
}
# share PERCENT PARTS prints one part of that share of the time.
share() {
	ms=$((seconds * 10 * $1 / $2))
	echo "$((ms > 1000 ? ms : 1000))ms"
}
# Go would spend up to a minute on minimizing each input that adds coverage.
fuzz() { run "$1" -run '^$' -fuzz "^$2\$" -fuzztime "$3" -fuzzminimizetime 20x; }

others=$(go list -f '{{$p := .}}{{range .TestGoFiles}}{{$p.Dir}}/{{.}}
{{end}}{{range .XTestGoFiles}}{{$p.Dir}}/{{.}}
{{end}}' ./... | while read -r file; do
	folder=${file%/*}
	[ -z "$file" ] || sed -n "s|^func \(Fuzz[A-Za-z0-9_]*\)(.*|\1 .${folder#"$PWD"}|p" "$file"
done | grep -v -e '^FuzzSequences ' -e '^FuzzTable ')

seed=$(date +%s)000000
fuzz ./fuzz FuzzSequences "$(share 25 1)"
run ./fuzz -v -run '^TestRandomScripts$' -seed "$seed" -duration "$(share 15 1)"
run ./fuzz -run '^TestPlacementRepeats$' -seed "$seed" -duration "$(share 5 1)"
run ./fuzz -race -run '^(TestConcurrentStress|TestCloseAmongCallers|TestRoomForAll)$' -seed "$seed" -duration "$(share 10 6)"
run ./fuzz -run '^TestFaultSweep$' -sweep
fuzz ./capi FuzzTable "$(share 10 1)"
run ./capi -v -run '^TestRandomScripts$' -seed "$seed" -duration "$(share 15 1)"
run ./capi -race -run '^TestConcurrentCalls$' -seed "$seed" -duration "$(share 5 1)"
each=$(share 15 "$(echo "$others" | wc -l)")
while read -r target package; do
	fuzz "$package" "$target" "$each"
done <<END
$others
END
exit $failed
