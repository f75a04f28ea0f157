// Command bench measures gpumem beside PyTorch's allocator and CUDA's pools, in
// turn in one run, and prints Markdown tables. docs/performance.md quotes some of
// them. Run it from the repository's root. A prebuilt binary needs no Go. The other
// allocators, called the peers, need g++, the CUDA toolkit and PyTorch.
package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"

	"github.com/alecthomas/kong"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

// bench is the command line, and what all sections share.
type bench struct {
	Sections    []string `default:"traces,calls,observers,others,waits,hits" enum:"traces,calls,observers,others,waits,hits" help:"What to measure: ${enum}."`
	Driver      string   `default:"cuda" enum:"cuda,sim" help:"cuda, or sim for gpumem alone on the simulated device."`
	Rounds      int      `default:"3" help:"Measure everything this many times, and show each side's fastest."`
	Passes      int      `default:"6" help:"Run each trace this many times in a round."`
	Peers       bool     `default:"true" negatable:"" help:"Run the peers, which needs a GPU."`
	Python      string   `default:"python3" help:"The Python that has PyTorch."`
	BuildPeer   bool     `help:"Only build the peers' program, for a later run."`
	PeerProgram string   `placeholder:"PATH" help:"Run this build of the peers' program."`
	CPUProfile  string   `name:"cpuprofile" placeholder:"OUT" help:"Write a CPU profile of gpumem's side."`
	Exporter    bool     `hidden:"" help:"Be the second process, whose buffer the first imports."`
	Traces      []string `arg:"" optional:"" help:"The traces to replay, if not those in trace/testdata."`

	out    io.Writer
	pairs  int // the frees and allocations in a timed loop
	events int // the length of the history beside which hits are timed
	driver cuda.Driver
	// failures are reported at the end, so that one costs no other figure.
	failures []error
}

// peerPairs is the length of the timed loop in torch_replay.cpp, on one thread.
const peerPairs = 400_000

func main() {
	b := &bench{out: os.Stdout, pairs: peerPairs, events: 1_000_000}
	kong.Parse(b, kong.Description("Measure gpumem beside its peers.")).FatalIfErrorf(b.run())
}

func (b *bench) run() (err error) {
	if b.Rounds < 1 || b.Passes < 2 {
		return errors.New("--rounds must be at least 1, and --passes at least 2")
	}
	if b.BuildPeer {
		_, err := buildPeer(b.Python)
		return err
	}
	if err := b.connect(); err != nil {
		return err
	}
	if b.Exporter {
		return b.export(os.Stdin)
	}
	if err := b.introduce(); err != nil {
		return err
	}
	if b.CPUProfile != "" {
		file, err := os.Create(b.CPUProfile)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }() // writes are not buffered
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	for _, section := range []struct {
		name string
		run  func() error
	}{{"traces", b.traces}, {"calls", b.calls}, {"observers", b.observers}, {"others", b.others}, {"waits", b.waits}, {"hits", b.hits}} {
		if slices.Contains(b.Sections, section.name) {
			b.fail(section.name, section.run())
		}
	}
	return errors.Join(b.failures...)
}

// fail notes err, unless it is nil.
func (b *bench) fail(what string, err error) {
	if err != nil {
		b.failures = append(b.failures, fmt.Errorf("%s: %w", what, err))
	}
}

// connect finds the driver.
func (b *bench) connect() (err error) {
	if b.Driver == "sim" {
		b.driver = sim.New(sim.Config{})
		return nil
	}
	if b.driver, err = cuda.Load(); err != nil {
		return fmt.Errorf("%w; --driver sim measures gpumem alone, with no GPU", err)
	}
	// Or each allocator would spend half a second on making the context anew.
	_, err = b.driver.DevicePrimaryCtxRetain(0)
	return err
}

// introduce finds the peers, and says what the figures are of.
func (b *bench) introduce() (err error) {
	device := "The SIMULATED device: these are not a GPU's times"
	if b.Driver != "sim" {
		if device, err = b.driver.DeviceGetName(0); err != nil {
			return err
		}
	}
	switch {
	case !b.Peers:
		b.PeerProgram = ""
	case b.PeerProgram == "" && b.Driver != "sim" && (slices.Contains(b.Sections, "traces") || slices.Contains(b.Sections, "calls")):
		if b.PeerProgram, err = buildPeer(b.Python); err != nil {
			return fmt.Errorf("%w; --no-peers measures gpumem alone", err)
		}
	}
	_, err = fmt.Fprintf(b.out, "%s. %s, %d CPUs. Each time is the fastest of %d rounds, and a trace has %d passes.\n",
		device, runtime.Version(), runtime.NumCPU(), b.Rounds, b.Passes)
	return err
}

// table prints a Markdown table whose first row is its header.
func (b *bench) table(title string, rows [][]string) error {
	text := "\n### " + title + "\n\n"
	for i, row := range rows {
		text += "| " + strings.Join(row, " | ") + " |\n"
		if i == 0 {
			text += strings.Repeat("|---", len(row)) + "|\n"
		}
	}
	_, err := io.WriteString(b.out, text)
	return err
}
