package fuzz

import (
	"flag"
	"slices"
	"testing"
)

var fullSweep = flag.Bool("sweep", false, "fail every driver call of each scenario, not only one in every few")

// TestScenariosRunAsWritten keeps the scenarios from quietly losing their point:
// a step whose buffer or graph could not be made is changed or skipped.
func TestScenariosRunAsWritten(t *testing.T) {
	for _, k := range load(t, "scenarios") {
		if o := run(t, k.script, false); o.ran.String() != k.String() {
			t.Errorf("%s ran as:\n%v", k.name, o.ran)
		}
	}
}

// TestFaultSweep fails each driver call of each scenario in turn, those of Close
// included: once, for lack of memory, from then on, and with a sticky error.
func TestFaultSweep(t *testing.T) {
	if testing.Short() {
		t.Skip("it runs every scenario many times")
	}
	for _, k := range load(t, "scenarios") {
		t.Run(k.name, func(t *testing.T) {
			found := findings{}
			faults := sweep(t, found, k.script, "once", "", 2) + sweep(t, found, k.script, "no-memory", "", 1) +
				sweep(t, found, k.script, "always", "", 7) + sweep(t, found, k.script, "sticky", "", 7) +
				sweep(t, found, k.script, "once", "any-call", 37) + sweep(t, found, k.script, "always", "any-call", 71)
			t.Logf("%d faults", faults)
		})
	}
}

// sweep runs a script with a fault at every stride-th call, and counts the faults.
func sweep(t *testing.T, found findings, s script, how, which string, stride int) (faults int) {
	if *fullSweep {
		stride = 1
	}
	fail := opNamed("fail")
	fault := step{fail, args{0, slices.Index(fail.operands[1].names, how), slices.Index(fail.operands[2].names, which)}}
	// Tidying up shows what a fault has lost, but is not itself failed. Once the
	// faults are past the script's end, it goes straight to Close instead.
	for _, ending := range [][]step{nil, {{op: opNamed("close")}}} {
		for ; ; fault.args[0] += stride {
			o := run(t, script{s.capacity, s.options, slices.Concat([]step{fault}, s.steps, ending)}, false)
			if found.report(t, how, o); o.injected == 0 {
				break
			}
			faults++
		}
	}
	if faults == 0 {
		t.Errorf("no call failed %s", how)
	}
	return faults
}
