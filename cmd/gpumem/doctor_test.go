package main

import (
	"errors"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/nvml"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

type fixedMonitor struct {
	usage cuda.Usage
	err   error
}

func (m fixedMonitor) Usage(cuda.UUID) (cuda.Usage, error) { return m.usage, m.err }

// idleGraphs is a driver whose launches succeed and do nothing.
type idleGraphs struct{ cuda.Driver }

func (idleGraphs) GraphLaunch(cuda.GraphExec, cuda.Stream) error { return nil }

func TestDoctorFindings(t *testing.T) {
	busy := cuda.Usage{Used: 3 << 30, ProcessesUnknown: true, Processes: []cuda.Process{{PID: 7, Name: "a\nb", Bytes: cuda.UnknownBytes}}}
	for _, test := range []struct {
		name          string
		machine       sim.Config
		monitor       cuda.Monitor
		spoil         func(*sim.Driver) cuda.Driver
		want, failure string
	}{
		{name: "two devices", machine: sim.Config{Devices: 2}, want: "device 1"},
		{name: "no virtual memory", machine: sim.Config{NoVirtualMemory: true}, want: "no: holes are not stitched"},
		{name: "no NVML", want: "unknown (nvml: unavailable)"},
		{name: "NVML refuses", monitor: fixedMonitor{err: errors.New("denied")}, want: "unknown (denied)"},
		{name: "NVML", monitor: fixedMonitor{usage: busy}, want: `3GiB in use; process 7 "a\nb" holds an unknown amount; NVML would not`},
		{name: "old driver", machine: sim.Config{Version: 12020}, failure: "CUDA 12.2: update it to 12.4"},
		{name: "full device", machine: sim.Config{Memory: 2 << 20}, want: "FAILED", failure: "out of memory"},
		{name: "wrong bytes", spoil: func(d *sim.Driver) cuda.Driver { return idleGraphs{d} }, want: "FAILED", failure: "not those sent"},
		{name: "one bad device of two", machine: sim.Config{Devices: 2}, want: "passed", failure: "device 0:", spoil: func(d *sim.Driver) cuda.Driver {
			d.Fail(sim.Failure{Method: "GraphInstantiateWithFlags"})
			return d
		}},
	} {
		t.Run(test.name, func(t *testing.T) {
			device := testdevice.Sim(t, test.machine)
			d := doctor{driver: device.Driver, monitor: test.monitor, noMonitor: nvml.ErrUnavailable}
			if test.spoil != nil {
				d.driver = test.spoil(device.Sim)
			}
			var out strings.Builder
			err := d.examine(&out)
			if !strings.Contains(out.String(), test.want) {
				t.Errorf("the report lacks %q:\n%s", test.want, &out)
			}
			if (err == nil) != (test.failure == "") || err != nil && !strings.Contains(err.Error(), test.failure) {
				t.Errorf("the error is %v, want %q", err, test.failure)
			}
		})
	}
}

func TestDoctorCommand(t *testing.T) {
	check := func(t *testing.T, driver string, status int, want string) {
		var out strings.Builder
		if got := run([]string{"doctor", "--driver", driver}, &out, &out); got != status || !strings.Contains(out.String(), want) {
			t.Errorf("status %d, want %d and %q:\n%s", got, status, want, &out)
		}
	}
	t.Run("sim", func(t *testing.T) { check(t, "sim", 0, "passed") })
	t.Run("gpu", func(t *testing.T) {
		testdevice.GPU(t)
		check(t, "cuda", 0, "passed")
	})
	t.Run("no GPU", func(t *testing.T) {
		if _, err := cuda.Load(); err == nil {
			t.Skip("this machine has a GPU")
		}
		check(t, "cuda", 1, "gpumem doctor --driver sim")
	})
}
