package fuzz

import (
	"encoding/json"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
)

var plantedTime = flag.Duration("planted", 0, "plant each bug in turn, and give the fuzzer this long to find it")

// A plantedBug replaces the only occurrence of some text in a source file.
type plantedBug struct{ name, file, right, wrong string }

// plantedBugs are those that the fuzzer must find, but for any in caughtByTest.
var plantedBugs = []plantedBug{
	{"first-use-skips-its-wait", "internal/mem/arena/notes.go", "!past.Precedes(line) {", "past.Collective() {"},
	{"free-forgets-other-streams", "internal/mem/arena/notes.go", "n.fences.Add(fence)", ""},
	{"merge-keeps-the-older-stamp", "internal/mem/blocks/blocks.go", "max(prev.Stamp, stamp)", "prev.Stamp"},
	{"stitched-buffer-has-no-past", "internal/mem/arena/stitched.go", "a.set.At(i).Stamp = stamp", "a.set.At(i).Stamp = 0"},
	{"forks-of-a-capture-not-read", "internal/graph/operands.go", "if !known {", "if false {"},
	{"generation-not-advanced", "internal/mem/arena/arena.go", "b.Gen++", ""},
	{"sweep-takes-unfinished-memory", "internal/heap/sweep.go", "c.Account.Suspended() && !c.Pool.keepsPages || c.After(hole).Passed()", "true"},
	{"host-pages-count-as-idle", "internal/mem/pages/range.go", " &^ r.host.word(w)", ""},
	{"host-pages-swept-under-work", "internal/heap/spill.go", "c.Account.Suspended() || !busy(c.After(hole))", "true"},
	{"host-pages-pass-their-limit", "internal/mem/pages/host.go", "s.host.bytes.Current+total > s.host.limit", "false"},
	{"woken-spill-stays-unpaid", "internal/heap/sleep.go", "st.unspill()", ""},
	{"woken-spill-keeps-its-class", "internal/mem/arena/host.go", "SetClass(s.Owner.Run, blocks.Large)", "SetClass(s.Owner.Run, blocks.Host)"},
	{"whole-sleep-skips-its-wait", "internal/sleep/whole.go", "st.Await(ctx, h.Device.Whole().Now())", "nil"},
	{"sleep-takes-shared-pages", "internal/sleep/layout.go", "units.Remove(run)", "_ = run"},
	{"sleeping-pages-count-as-idle", "internal/mem/pages/range.go", " &^ r.dormant.word(w)", ""},
	{"closed-pool-loses-its-bytes-in-a-whole-sleep", "internal/sleep/contents.go", "(open || s.together[p])", "open"},
	{"borrowing-skips-its-wait", "internal/heap/borrow.go", "past.Order(c.Line().ForMemory())", "past.Seal()"},
	{"stitched-mapping-keeps-old-pages", "internal/mem/pages/mapping.go", "r.slot(unit).aliases = append(r.slot(unit).aliases, alias)", "_, _ = unit, alias"},
	{"window-unmapped-under-a-launch", "internal/graph/footprint.go", "st.Retire(c, last)", "st.Retire(c, nil)"},
	{"graph-keeps-its-pool-count", "internal/graph/footprint.go", "st.Release(f.pool, f.use)", ""},
	{"launches-not-ordered", "internal/graph/launch/order.go", "latest.Order(line)", "latest.Seal()"},
	{"input-let-go-before-the-launch-ends", "internal/graph/footprint.go", "LetGo(held, last)", "LetGo(held, nil)"},
	{"output-left-on-shared-pages", "internal/mem/window/window.go", "if outputs.Has(unit) {", "if outputs.Has(unit) && unit > run.Start {"},
	{"failed-mapping-not-rolled-back", "internal/mem/pages/mapping.go", "r.unmapAll(mappings[:mapped])", "r.unmapAll(mappings[:max(mapped-1, 0)])"},
	{"sleep-ignores-other-streams", "internal/mem/arena/notes.go", "fences.Add(line.Now())", "_ = line"},
	{"free-by-address-ignores-captures", "internal/heap/lookup.go", " && c.FreesFast()", ""},
	{"hole-changes-class-without-its-past", "internal/mem/place/place.go", "gain{part, h.Stamp}", "gain{part, 0}"},
	{"busy-pages-exchanged", "internal/mem/place/exchange.go", "units.Remove(run)", ""},
	{"mapping-keeps-leaving-pages", "internal/mem/place/mappings.go", "s.trimStart(m, leaving)", ""},
	{"export-skips-its-wait", "internal/share/segment.go", "past.Wait(context.Background())", "func() error { _ = past; return context.Background().Err() }()"},
	{"lent-buffer-has-no-past", "internal/graph/loan.go", "max(c.At(i).Stamp, h.began)", "min(c.At(i).Stamp, h.began)"},
	{"launch-ignores-lent-work-elsewhere", "internal/graph/lend.go", "l.order.Follow(l.work)", ""},
	{"host-copy-ignores-marks", "internal/sleep/contents.go", " || changed[c.Life]", ""},
	{"host-copy-ignores-checksums", "internal/sleep/contents.go", "sums[i] != at.sum", "at.sum == 0"},
	{"child-graphs-not-read", "internal/graph/nodes/reader.go", "err = r.graph(child)", "_ = child"},
	{"young-buffer-never-held", "internal/graph/ledger.go", "l.young, l.frontier = nil, now", "l.frontier = now"},
	{"named-buffer-let-go-in-the-capture", "internal/graph/operands.go", " || c.reader.Names(d.Span)", ""},
	{"addresses-only-at-8-byte-offsets", "internal/graph/nodes/reader.go", "rest = rest[4:]", "rest = rest[8:]"},
	{"memory-operations-not-read", "internal/graph/nodes/reader.go", "r.words = append(r.words, operands...)", "_ = operands"},
	{"conditional-keeps-nothing", "internal/graph/nodes/reader.go", "default:\n\t\tr.Unread = AllMemory", "default:"},
	{"nccl-kernel-accepted", "internal/graph/nodes/reader.go", "r.NCCL = name", ""},
	{"kept-pool-ignores-launches", "internal/heap/keepers.go", "fences.Merge(g.Launches())", "_ = g"},
	{"stale-transient-accepted", "internal/graph/launch/order.go", "return errStale", ""},
	{"nested-launch-waits", "internal/graph/launch/turn.go", "return errCycle", "select {}"},
	{"foreign-graph-followed-on-one-stream", "internal/graph/foreign.go", "h.Device.Fences()", "timeline.Fences{f.capture.origin.Line.Now()}"},
	{"weak-edge-taken-for-full", "internal/stream/timeline/lane.go", "finished || edge.Full()", "finished || true"},
	{"fork-loses-its-priority", "cuda/graph.go", "flags |= InstantiateNodePriority", ""},
	{"ordered-pool-lends-its-scratch", "internal/heap/cache.go", " || c.Role == CallerOrdered && !c.Pool.dead", ""},
	{"ordered-pool-forgets-its-launches", "internal/graph/footprint.go", "st.RemoveKeeper(f.pool, nil, last)", ""},
	{"borrows-from-every-stream", "internal/heap/borrow.go", "chosen[key] && allUsable(work)", "chosen[key] || allUsable(work)"},
	{"waits-for-every-stream", "internal/heap/await.go", "work.WaitAny(", "work.Wait("},
	{"elastic-range-unmapped-under-work", "internal/elastic/backing.go", "return f.Finished() }", "return true }"},
	{"elastic-range-ignores-graphs", "internal/elastic/elastic.go", "work.Merge(st.LaunchesOver(e.whole))", "work.Merge(b.pool.Launches())"},
	{"backing-again-skips-its-wait", "internal/elastic/elastic.go", "fence.OrderIfRunning(line)", "fence.Seal()"},
	{"busy-mapping-evicted", "internal/mem/place/mappings.go", "return m.Idle(poller) })", "return m.Idle(poller) || true })"},
	{"mapping-idle-once-freed", "internal/mem/arena/stitched.go", "freedAt.Store(epoch)", "freedAt.Store(0)"},
	{"event-kept-from-a-sudden-capture", "internal/stream/timeline/timeline.go", "err != nil {\n\t\tt.device.recycle(event)", "false {"},
	{"trim-breaks-a-recorded-capture", "internal/stream/timeline/device.go", "d.NoteCapture(delta)", ""},
	{"fleeting-use-skips-its-wait", "internal/mem/arena/notes.go", "!past.Precedes(line) {", "!past.Precedes(line) && !line.Fleeting {"},
	{"transient-forgets-earlier-readers", "internal/graph/loan.go", "l.member.Admit(user)", "l.member.Admit(cmp.Or(c.Line(), user))"},
	{"alloc-at-ignores-launches", "internal/graph/place.go", "followLaunches(p.cache, ref.Index())", ""},
	{"host-bytes-ignores-graphs", "internal/heap/managed_buffer.go", "work = st.LaunchesOver(b)", "work = b.Pool().Launches()"},
	{"copies-joined-across-chunks", "internal/sleep/copier.go", "n > 0 && sameBuffer", "n > 0"},
}

// caughtByTest names the test that catches each bug that no script can reach.
var caughtByTest = map[string]struct{ pkg, test string }{
	// A script's device is too small to pass the bound on kept mappings.
	"busy-mapping-evicted":    {"alloc", "TestMappingsInUseOutlastTheBound"},
	"mapping-idle-once-freed": {"alloc", "TestMappingsInUseOutlastTheBound"},
	"undeclared-eviction":     {"alloc", "TestMappingsOutlastHiddenWork"},
	// Scripts seldom evict the start of a mapping and then grow across its edge.
	"mapping-keeps-leaving-pages": {"internal/mem/place", "TestForgetKeepsWhatLiesBetweenLeavingPages"},
	// One script in some ten thousand has a node on a stream that the allocator has not seen join.
	"forks-of-a-capture-not-read": {"capture", "TestBufferNamedOnlyByAStreamThatJoinedByRawCalls"},
	// Only C has fleeting streams.
	"fleeting-use-skips-its-wait": {"capi", "TestUseWaitsForThePreviousLifeOnAnyStream"},
	// A script cannot make the system put two pinned regions side by side.
	"copies-joined-across-chunks": {"internal/sleep", "TestCopiesAreJoinedOnlyWithinAChunk"},
	// A checksum finds every change that a script makes, marked or not.
	"host-copy-ignores-marks": {"alloc", "TestReadOnlyPoolFollowsItsBuffers"},
	// No script drops the input of a graph that nobody announced.
	"table-anchored-memory-swept":                 {"capi", "TestUnannouncedGraphsInputLeavesOnlyForItsOwnLibrary"},
	"table-anchored-memory-borrowed":              {"capi", "TestUnannouncedGraphsInputLeavesOnlyForItsOwnLibrary"},
	"table-anchored-mapping-dropped":              {"capi", "TestUnannouncedGraphsStitchedInputKeepsItsMapping"},
	"table-anchored-memory-leaves-under-a-launch": {"capi", "TestUnannouncedGraphsInputLeavesOnlyAfterItsLaunches"},
	// The fuzzer does not find it within the default time limit.
	"table-default-limit-counts-every-pool": {"capi", "TestDefaultLimitLeavesOutWhatAnotherLibraryHolds"},
	// A live buffer must keep its place in the shelves' table across a rare step, and its size must then be asked for.
	"table-shelf-serves-lent-work":     {"capi", "TestKeptScripts"},
	"table-shelf-outlives-its-stream":  {"capi", "TestKeptScripts"},
	"table-shelf-ignores-a-live-limit": {"capi", "TestKeptScripts"},
	// No script revives a buffer while a graph lives.
	"table-shelf-takes-a-revived-buffer": {"capi", "TestARevivedBufferThatAGraphKeepsIsNotShelved"},
	// A smaller request must take a shelved buffer, and the next must land in its surplus.
	"table-shelf-surplus-keeps-the-old-stamp": {"capi", "TestKeptScripts"},
	"table-shelf-forgets-a-cut":               {"capi", "TestKeptScripts"},
	// It takes a rare wait, in a script with the option that looks for held locks.
	"table-capture-end-waits-under-the-lock": {"capi", "TestKeptScripts"},
	// A script cannot act between two driver calls of one step.
	"event-kept-from-a-sudden-capture":       {"alloc", "TestCaptureBegunJustBeforeAnEventIsRecorded"},
	"undeclared-wait-covers-frees-meanwhile": {"alloc", "TestWaitForTheDeviceCoversNoLaterFree"},
}

// plant returns the path of the bug's file, and its text with the bug in it.
func (b plantedBug) plant(t *testing.T) (path, text string) {
	path, err := filepath.Abs(filepath.Join("..", b.file))
	check(t, err)
	source, err := os.ReadFile(path)
	check(t, err)
	if n := strings.Count(string(source), b.right); n != 1 {
		t.Fatalf("%s has %q %d times, not once: update the planted bug", b.file, b.right, n)
	}
	return path, strings.Replace(string(source), b.right, b.wrong, 1)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestPlantedBugsStillApply(t *testing.T) {
	for _, b := range slices.Concat(plantedBugs, undeclaredBugs, tableBugs) {
		t.Run(b.name, func(t *testing.T) { b.plant(t) })
	}
}

var firstComment = regexp.MustCompile(`(?m)^\s*# (.{1,100})`)

// TestPlantedBugsAreFound measures the fuzzer and the tests of caughtByTest. The bugs
// reach the compiler through an overlay, and never the tree.
func TestPlantedBugsAreFound(t *testing.T) {
	if *plantedTime == 0 {
		t.Skip("run planted.sh, or pass -planted")
	}
	target{".", "FuzzSequences", "none"}.find(t, slices.Concat(plantedBugs, undeclaredBugs))
	target{"../capi", "FuzzTable", "table-none"}.find(t, tableBugs)
}

// A target is a fuzz target, and the name of the subtest that runs it with no bug planted.
type target struct{ folder, name, control string }

func (fuzzer target) find(t *testing.T, bugs []plantedBug) {
	// Otherwise a real bug would pass for each planted one.
	if !t.Run(fuzzer.control, func(t *testing.T) {
		if output, _, found := fuzzWith(t, fuzzer, nil); found {
			t.Fatalf("the fuzzer has a finding with no bug planted:\n%s", output)
		}
	}) {
		return
	}
	for _, b := range bugs {
		t.Run(b.name, func(t *testing.T) {
			path, text := b.plant(t)
			changed := filepath.Join(t.TempDir(), "planted.go")
			check(t, os.WriteFile(changed, []byte(text), 0o600))
			replace := map[string]string{path: changed}
			if by, ok := caughtByTest[b.name]; ok {
				wantVerdict(t, "PASS", by.pkg, by.test, nil)
				wantVerdict(t, "FAIL", by.pkg, by.test, replace)
				t.Logf("%-46s caught by %s.%s", b.name, by.pkg, by.test)
				return
			}
			output, took, found := fuzzWith(t, fuzzer, replace)
			comment := firstComment.FindStringSubmatch(output)
			if !found || comment == nil {
				t.Fatalf("%s: not found in %v:\n%s", b.name, took, output)
			}
			t.Logf("%-46s %5.1f s  %s", b.name, took.Seconds(), comment[1])
		})
	}
}

// writeOverlay returns a file for go's -overlay flag.
func writeOverlay(t *testing.T, replace map[string]string) string {
	path := filepath.Join(t.TempDir(), "overlay.json")
	description, err := json.Marshal(map[string]any{"Replace": replace})
	check(t, err)
	check(t, os.WriteFile(path, description, 0o600))
	return path
}

// wantVerdict runs one test with some files replaced. It looks for the test's own
// verdict, since the exit status would also report a bug that does not compile.
func wantVerdict(t *testing.T, verdict, pkg, test string, replace map[string]string) {
	out, err := exec.Command("go", "test", "-v", "-vet=off", "-timeout=2m", "-overlay", writeOverlay(t, replace), "-run", "^"+test+"$", "../"+pkg).CombinedOutput()
	if !strings.Contains(string(out), "--- "+verdict+": "+test+" ") {
		t.Fatalf("%s.%s did not %s (%v):\n%s", pkg, test, verdict, err, out)
	}
}

// fuzzWith builds the fuzzer with some files replaced, and runs one worker from
// the ordinary seeds alone: no cache, and none of the scripts of earlier findings.
func fuzzWith(t *testing.T, which target, replace map[string]string) (output string, took time.Duration, found bool) {
	pattern, dir := "^"+which.name+"$", t.TempDir()
	overlay, binary := writeOverlay(t, replace), filepath.Join(dir, "fuzzer")
	check(t, os.CopyFS(filepath.Join(dir, "testdata", "scenarios"), os.DirFS("testdata/scenarios")))
	if out, err := exec.Command("go", "test", "-c", "-vet=off", "-overlay", overlay, "-fuzz", pattern, "-o", binary, which.folder).CombinedOutput(); err != nil {
		t.Fatalf("building: %v\n%s", err, out)
	}
	fuzzer := exec.Command(binary, "-test.run=^$", "-test.fuzz="+pattern, "-test.fuzzcachedir=cache", "-test.parallel=1",
		"-test.fuzzminimizetime=0", "-test.fuzztime="+plantedTime.String())
	fuzzer.Dir = dir
	start := time.Now()
	out, err := fuzzer.CombinedOutput()
	return string(out), time.Since(start), err != nil
}
