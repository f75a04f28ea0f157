package trace

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/snapshot"
)

const mib = 1 << 20

// replay runs tr on d or, if that is nil, on a new simulated device.
func replay(t *testing.T, d *testdevice.Device, tr *Trace, options Options) *Result {
	t.Helper()
	if d == nil {
		d = testdevice.Sim(t, sim.Config{})
	}
	options.Config.Driver = d.Driver
	result, err := tr.Replay(t.Context(), options)
	if err != nil {
		t.Fatal(err)
	}
	return result
}

func wasteMiB(tr *Trace, r *Result) int64 {
	reserved, _ := r.PeakReserved()
	return (reserved - tr.PeakLive() + mib/2) / mib
}

func TestEveryLineOnBothDevices(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		tr := mustRead(t, everyLine)
		for _, options := range []Options{{}, {Verify: true}, {Busy: true}, {Verify: true, Busy: true}} {
			result := replay(t, d, tr, options)
			all, graphs := result.PeakReserved()
			if len(result.Passes) != DefaultPasses || len(result.Passes[1].Captures) != 1 || all < tr.PeakLive() || graphs < tr.GraphPeakLive() || graphs > all {
				t.Errorf("%+v gives %+v", options, result)
			}
		}
	})
}

func TestFiguresAreTheDrivers(t *testing.T) {
	for _, name := range []string{"resnet-multiscale", "graphs-descending"} {
		d := testdevice.Sim(t, sim.Config{})
		var atStart, atEnd int
		count := func() int {
			return d.Sim.Calls("MemAlloc", "MemFree", "MemCreate", "MemRelease", "MemMap", "MemUnmap", "MemSetAccess", "MemAddressReserve", "MemAddressFree")
		}
		result := replay(t, d, recording(t, name), Options{Passes: 2, Progress: func(done, total int64) {
			switch done {
			case 0:
				atStart = count()
			case total / 2: // last at the start of the second pass
				atEnd = count()
			}
		}})
		if got, want := result.Passes[0].MemoryCalls, int64(atEnd-atStart); got != want || want == 0 {
			t.Errorf("%s: counted %d memory calls, and the driver %d", name, got, want)
		}
		if got, _ := result.PeakReserved(); got != d.Sim.Usage().PeakPhysicalBytes {
			t.Errorf("%s: the peak is %d, and the driver's %d", name, got, d.Sim.Usage().PeakPhysicalBytes)
		}
	}
}

func TestGraphPeakIsOfOneMoment(t *testing.T) {
	const first, second = "capture 0 0\na 0 134217728 0\nf 0\nend\n", "capture 1 0\na 0 67108864 0\nf 0\nend\n"
	for text, want := range map[string]int64{first + second: 192 * mib, first + "destroy 0\nclose 0\nsync\nempty\n" + second: 128 * mib} {
		if _, got := replay(t, nil, mustRead(t, text), Options{Passes: 1}).PeakReserved(); got != want {
			t.Errorf("graph pools peak at %d, want %d, for:\n%s", got, want, text)
		}
	}
}

// Under a limit, even one that is never reached, the peaks are noted at every change of pool.
func TestGraphPeakOfManyPools(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var text strings.Builder
	for i := range 60 {
		fmt.Fprintf(&text, "capture %d 0\na 0 %d 0\na %d %d 0\nf 0\nend\n", random.IntN(20), random.IntN(40*mib), i+1, random.IntN(3*mib))
	}
	tr := mustRead(t, text.String())
	_, want := replay(t, nil, tr, Options{Passes: 1, Config: alloc.Config{Limit: 1 << 36}}).PeakReserved()
	if _, got := replay(t, nil, tr, Options{Passes: 1}).PeakReserved(); got != want {
		t.Errorf("graph pools peak at %d, want %d", got, want)
	}
}

func TestOneBufferStaysLiveAcrossPasses(t *testing.T) {
	options := Options{Config: alloc.Config{Driver: testdevice.Sim(t, sim.Config{}).Driver}, Passes: 3}
	err := mustRead(t, "a 0 1000 0\na 1 5000 0\nf 0").withPlayer(t.Context(), options, func(p *player) error {
		for pass := range options.Passes {
			if _, err := p.runPass(); err != nil {
				return err
			}
			if stats := p.allocator.Stats(); stats.Allocs-stats.Frees != 1 || stats.Allocs != int64(2*pass+3) {
				t.Errorf("after pass %d there are %d allocations and %d frees", pass+1, stats.Allocs, stats.Frees)
			}
		}
		return nil
	})
	if err != nil {
		t.Error(err)
	}
}

func TestWarmIsTheMedianAfterTheFirst(t *testing.T) {
	r := Result{Calls: 10, Passes: []Pass{{Time: 1}, {Time: 900}, {Time: 100}, {Time: 200}, {Time: 400}}}
	for _, want := range []float64{30, 20, 50, 90, 0} {
		if got := r.WarmNanoseconds(); got != want {
			t.Errorf("%d passes give %v, want %v", len(r.Passes), got, want)
		}
		r.Passes = r.Passes[:len(r.Passes)-1]
	}
}

func TestBusyOnBothDevices(t *testing.T) {
	const onFirst, onSecond = "a 0 268435456 0\nf 0\n", "a 0 268435456 1\n"
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		for between, want := range map[string]int64{
			"": 512 * mib, "sync 1\n": 512 * mib, "sync 0\n": 256 * mib, "sync\n": 256 * mib,
			"wait 2 0\nsync 2\n":           256 * mib,
			"wait 2 0\nwait 3 2\nsync 3\n": 256 * mib,
			"wait 3 2\nwait 2 0\nsync 3\n": 512 * mib, // 3 followed 2 before 2 followed 0
			"wait 0 2\nsync 2\n":           512 * mib,
			"wait 2 0\n":                   512 * mib,
		} {
			if got, _ := replay(t, d, mustRead(t, onFirst+between+onSecond), Options{Passes: 1, Busy: true}).PeakReserved(); got != want {
				t.Errorf("with %q between the streams, the peak is %d, want %d", between, got, want)
			}
		}
	})
}

func TestWaitsAroundACaptureOnBothDevices(t *testing.T) {
	tr := mustRead(t, "a 0 1000 1\nwait 1 1\ncapture 0 0\nwait 0 1\nu 0 0\ndone 0 0\nwait 2 1\nend\nlaunch 0 2\ndone 0 1\nf 0")
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		if result := replay(t, d, tr, Options{Passes: 2, Verify: true, Busy: true}); len(result.Passes[1].Captures) != 1 {
			t.Errorf("the replay gives %+v", result)
		}
	})
}

// scribbler overwrites the last word of the first buffer when the second is marked.
type scribbler struct {
	cuda.Driver
	victim *cuda.DevicePtr
}

func (s scribbler) MemsetD32Async(p cuda.DevicePtr, value uint32, count int64, raw cuda.Stream) error {
	if *s.victim == 0 {
		*s.victim = p.Add(4 * (count - 1))
	} else if err := s.MemsetD8Async(*s.victim, 0xff, 1, raw); err != nil {
		return err
	}
	return s.Driver.MemsetD32Async(p, value, count, raw)
}

type simulatedScribbler struct {
	scribbler
	simulator
}

func TestVerifyFindsOneWrongByteOnBothDevices(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		for name, text := range map[string]string{
			"freed":    "step\na 0 100000001 0\na 1 8 0\nf 0",
			"left":     "step\na 0 1 0\na 1 8 0",
			"captured": "capture 0 0\na 0 5000 0\na 1 8 0\nf 0\nend",
		} {
			faulty := scribbler{d.Driver, new(cuda.DevicePtr)}
			config := alloc.Config{Driver: faulty}
			if d.Sim != nil {
				config.Driver = simulatedScribbler{faulty, d.Sim}
			}
			_, err := mustRead(t, text).Replay(t.Context(), Options{Config: config, Verify: true})
			if bad, ok := errors.AsType[*LineError](err); !ok || bad.Line != 2 || !errors.Is(err, ErrCorrupted) {
				t.Errorf("%s: the error is %v, want line 2's buffer to be corrupted", name, err)
			}
		}
	})
}

// hasty says that work has finished without asking, so nothing orders its reuse.
type hasty struct{ *sim.Driver }

func (hasty) EventQuery(cuda.Event) (bool, error)   { return true, nil }
func (hasty) StreamQuery(cuda.Stream) (bool, error) { return true, nil }

func TestVerifyReportsRaces(t *testing.T) {
	options := Options{Config: alloc.Config{Driver: hasty{sim.New(sim.Config{})}}, Verify: true}
	_, err := mustRead(t, "a 0 268435456 0\nf 0\na 1 268435456 1").Replay(t.Context(), options)
	if !errors.Is(err, ErrCorrupted) || !errors.Is(err, sim.ErrRace) {
		t.Errorf("the error is %v, want a race", err)
	}
}

// The simulated device fails the test if a failed replay leaks.
func TestFailureNamesItsLine(t *testing.T) {
	for text, want := range map[string]error{
		"a 0 1000 0\n\na 1 999999999 0":                  alloc.ErrOutOfMemory,
		"capture 0 0\na 0 1000 0\na 1 999999999 0\nend":  alloc.ErrOutOfMemory,
		"capture 0 0\na 0 1000 0\nu 0 1\nend":            alloc.ErrOutsideCapture,
		"a 0 1000 0\nu 0 1\na 1 999999999 1\nf 0\nf 1\n": alloc.ErrOutOfMemory,
	} {
		for _, thorough := range []bool{false, true} {
			config := alloc.Config{Driver: testdevice.Sim(t, sim.Config{}).Driver, Limit: 64 * mib}
			_, err := mustRead(t, text).Replay(t.Context(), Options{Config: config, Verify: thorough, Busy: thorough})
			if !errors.Is(err, want) || !strings.HasPrefix(err.Error(), "line 3: ") || strings.Contains(err.Error(), "\n") {
				t.Errorf("%q gives %v, want only %v on line 3", text, err, want)
			}
		}
	}
}

func TestProgressAndCancel(t *testing.T) {
	tr := mustRead(t, strings.Repeat("a 0 1 0\nf 0\n", pauseEvery))
	var seen []int64
	replay(t, nil, tr, Options{Passes: 2, Progress: func(done, total int64) { seen = append(seen, 4*done/total) }})
	if want := []int64{0, 1, 2, 2, 3, 4}; !slices.Equal(seen, want) {
		t.Errorf("progress in quarters is %v, want %v", seen, want)
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	config := alloc.Config{Driver: testdevice.Sim(t, sim.Config{}).Driver}
	if _, err := tr.Replay(ctx, Options{Config: config, Verify: true, Progress: func(int64, int64) { cancel() }}); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled replay gives %v", err)
	}
}

func TestSnapshotAtPeak(t *testing.T) {
	tr := mustRead(t, everyLine) // whose peak is inside a capture
	config := alloc.Config{Driver: testdevice.Sim(t, sim.Config{}).Driver}
	peak, err := tr.SnapshotAtPeak(t.Context(), Options{Config: config})
	if err != nil {
		t.Fatal(err)
	}
	if got := peak.All().Requested(); got != tr.PeakLive() || peak.Validate() != nil || len(peak.History) == 0 {
		t.Errorf("the snapshot has %d live bytes, want %d; %d events; %v", got, tr.PeakLive(), len(peak.History), peak.Validate())
	}
	config.Limit = 32 * mib
	peak, err = tr.SnapshotAtPeak(t.Context(), Options{Config: config})
	if !errors.Is(err, alloc.ErrOutOfMemory) || peak == nil || peak.All().Bytes(snapshot.Live) < 3001000 {
		t.Errorf("out of memory gives %v and %+v", err, peak)
	}
}
