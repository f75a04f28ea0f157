package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/sizes"
	"github.com/gpumem/gpumem/report"
	"github.com/gpumem/gpumem/snapshot"
	"github.com/gpumem/gpumem/snapshot/heapprof"
	"github.com/gpumem/gpumem/snapshot/snapfile"
	"github.com/gpumem/gpumem/snapshot/snapjson"
	"github.com/gpumem/gpumem/snapshot/torch"
	"github.com/gpumem/gpumem/trace"
)

type replayCmd struct {
	Driver         string   `enum:"auto,cuda,sim" default:"auto" help:"cuda is GPU 0, sim the simulated device, and auto the GPU if there is one."`
	Passes         int      `default:"6" help:"Run the trace this many times, keeping the cache."`
	Limit          sizeFlag `placeholder:"SIZE" help:"Reserve at most this much, such as 512MiB."`
	Spill          sizeFlag `placeholder:"SIZE" help:"Let buffers that do not fit spill to this much of the host's memory."`
	JSON           bool     `help:"Print one JSON object instead of the table."`
	Verify         bool     `help:"Mark every buffer when it is allocated and check it when it is freed."`
	Busy           bool     `help:"Let no stream's work finish before the next sync, as under real kernels."`
	UndeclaredUses bool     `help:"Follow PyTorch's rule: freed memory leaves its stream only after a wait for the whole device. A PyTorch history always does."`
	Latency        bool     `default:"true" negatable:"" help:"Time each call in one more cold pass, unless verifying."`
	Snapshot       string   `placeholder:"OUT" help:"Write the snapshot at the peak or the failure: JSON, or by OUT's ending .pickle or .pb.gz. With .html, write the whole run's page."`
	SourceDevice   *int     `placeholder:"N" help:"Replay this device of a snapshot that has the history of several."`
	Trace          string   `arg:"" help:"A trace, or a gpumem or PyTorch snapshot with history, gzipped or not."`
}

// sizeFlag is a positive number of bytes.
type sizeFlag int64

func (s *sizeFlag) UnmarshalText(text []byte) error {
	n, err := sizes.Parse(string(text))
	if err != nil || n == 0 {
		return fmt.Errorf("%q is not a size above 0, such as 512MiB or 1.5GiB", text)
	}
	*s = sizeFlag(n)
	return nil
}

func (c *replayCmd) Run(con *console) error {
	if c.Passes < 1 {
		return fmt.Errorf("--passes is %d, and must be at least 1", c.Passes)
	}
	if c.Snapshot != "" && sameFile(c.Snapshot, c.Trace) {
		return fmt.Errorf("writing the snapshot would replace %s: give it a name of its own", c.Trace)
	}
	t, recorded, original, err := c.open()
	if err != nil {
		return err
	}
	device, err := chooseDevice(c.Driver)
	if err != nil {
		return err
	}
	options := trace.Options{
		Config: alloc.Config{Driver: device.driver, Limit: int64(c.Limit), Spill: int64(c.Spill)},
		Passes: c.Passes, Verify: c.Verify, Busy: c.Busy, UndeclaredUses: c.UndeclaredUses,
	}
	if c.Spill > 0 { // the table tells of a spill, and each of the replays below would log one
		options.Config.Logger = slog.New(slog.NewTextHandler(con.err, &slog.HandlerOptions{Level: slog.LevelError}))
	}
	var done func()
	options.Progress, done = progressBar(con.err)
	result, err := t.Replay(context.Background(), options)
	done()
	var retried *trace.Retried
	if recorded != nil && (err == nil || errors.Is(err, alloc.ErrOutOfMemory)) {
		var retryErr error
		options.Progress, done = progressBar(con.err)
		retried, retryErr = trace.Retry(context.Background(), recorded, options)
		done()
		err = errors.Join(err, retryErr)
	}
	var latency trace.Latency
	if err == nil && c.Latency && !c.Verify {
		options.Progress, done = progressBar(con.err)
		latency, err = t.ColdLatency(context.Background(), options)
		done()
	}
	if err == nil {
		err = c.print(con.out, replayed{t, original, retried, device, result, latency})
	} else if err = fmt.Errorf("%s, on %s: %w", c.Trace, device, err); retried != nil {
		err = fmt.Errorf("%w\nthe recorded run's failed request: %s", err, c.describeRetry(retried))
	}
	if outOfMemory := errors.Is(err, alloc.ErrOutOfMemory); outOfMemory || c.Snapshot != "" && err == nil {
		err = errors.Join(err, c.explain(con, t, options, outOfMemory))
	}
	return err
}

// open returns the trace and, if it is a snapshot's history, that snapshot and what its run did.
func (c *replayCmd) open() (*trace.Trace, *snapshot.Snapshot, *trace.Original, error) {
	t, err := trace.Open(c.Trace)
	if !errors.Is(err, trace.ErrSnapshot) {
		if err == nil && c.SourceDevice != nil {
			err = fmt.Errorf("--source-device is for snapshots, and %s is a trace", c.Trace)
		}
		return t, nil, nil, err
	}
	if info, err := os.Stat(c.Trace); err == nil && !info.Mode().IsRegular() { // its start is gone
		return nil, nil, nil, fmt.Errorf("%s: a snapshot cannot be replayed from a pipe: save it to a file", c.Trace)
	}
	snaps, err := snapfile.Open(c.Trace)
	if err != nil {
		return nil, nil, nil, err
	}
	var original trace.Original
	snap, err := c.withHistory(snaps)
	if err == nil {
		t, original, err = trace.FromSnapshot(snap)
	}
	if err != nil {
		return nil, nil, nil, fmt.Errorf("%s: %w", c.Trace, err)
	}
	return t, snap, &original, nil
}

func (c *replayCmd) withHistory(snaps []*snapshot.Snapshot) (chosen *snapshot.Snapshot, err error) {
	var devices []int
	for _, s := range snaps {
		if len(s.History) == 0 {
			continue
		}
		if devices = append(devices, s.Device.Index); c.SourceDevice == nil || *c.SourceDevice == s.Device.Index {
			chosen = s
		}
	}
	switch {
	case devices == nil:
		return nil, trace.ErrNoHistory
	case chosen == nil || (c.SourceDevice == nil && len(devices) > 1):
		return nil, fmt.Errorf("the devices with history are %v: choose one with --source-device", devices)
	}
	return chosen, nil
}

// explain prints the verdict on a failure, and writes any snapshot. It replays again,
// so that history costs the measured passes nothing.
func (c *replayCmd) explain(con *console, t *trace.Trace, options trace.Options, failed bool) error {
	take := t.SnapshotAtPeak
	format, isPage := formatOf(c.Snapshot)
	if failed {
		take = t.SnapshotAtFailure
	} else if isPage { // its timeline shows the peak, and what came after it too
		take = t.SnapshotAtEnd
	}
	var done func()
	options.Progress, done = progressBar(con.err)
	snap, err := take(context.Background(), options)
	done()
	if snap == nil {
		return err
	}
	snap.Source = fmt.Sprintf("a replay of %s, %s", c.Trace, snap.Source)
	if c.Snapshot != "" {
		if err := snapfile.Save(c.Snapshot, format, snap); err != nil {
			return err
		}
	}
	if snap.Failure == nil {
		return nil
	}
	return report.Options{}.Verdict(con.err, snap)
}

// formatOf returns the format that a file's name asks for.
func formatOf(path string) (format snapfile.Format, isPage bool) {
	switch filepath.Ext(strings.TrimSuffix(strings.ToLower(path), ".gz")) {
	case ".pickle", ".pkl":
		return torch.Write, false
	case ".pprof", ".pb":
		return heapprof.Write, false
	case ".html", ".htm":
		return report.Options{}.HTML, true
	}
	return snapjson.Write, false
}

// replayDevice is a driver, with its name as --driver has it.
type replayDevice struct {
	driver cuda.Driver
	name   string
	noGPU  error // why auto chose the simulated device
}

func chooseDevice(flag string) (replayDevice, error) {
	var device replayDevice
	if flag != "sim" {
		driver, err := cuda.Load()
		if flag == "cuda" || !errors.Is(err, cuda.ErrNoDriver) {
			return replayDevice{driver: driver, name: "cuda"}, err
		}
		device.noGPU = err
	}
	device.driver, device.name = sim.New(sim.Config{}), "sim"
	return device, nil
}

func (d replayDevice) String() string {
	if d.name == "sim" {
		return "the simulated device"
	}
	return "the GPU"
}

// progressBar returns a function that draws a bar on w if that is a terminal and
// the work proves long, and one that erases it. A broken terminal stops no work.
func progressBar(w io.Writer) (update func(done, total int64), erase func()) {
	if file, ok := w.(*os.File); !ok || !term.IsTerminal(int(file.Fd())) {
		return nil, func() {}
	}
	const long = 300 * time.Millisecond
	var bar *progressbar.ProgressBar
	began := time.Now()
	update = func(done, total int64) {
		if bar == nil && time.Since(began) > long {
			bar = progressbar.NewOptions64(total, progressbar.OptionSetWriter(w), progressbar.OptionSetDescription("replaying"),
				progressbar.OptionThrottle(100*time.Millisecond), progressbar.OptionClearOnFinish())
		}
		if bar != nil {
			_ = bar.Set64(done)
		}
	}
	return update, func() {
		if bar != nil {
			_ = bar.Clear()
		}
	}
}
