package main

import (
	"errors"
	"fmt"
	"io"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/nvml"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/report"
)

type doctorCmd struct {
	Driver string `enum:"cuda,sim" default:"cuda" help:"cuda is this machine's GPUs, and sim the simulated device."`
}

func (c *doctorCmd) Run(con *console) error {
	if c.Driver == "sim" {
		return doctor{driver: sim.New(sim.Config{}), noMonitor: errors.New("the device is simulated")}.examine(con.out)
	}
	driver, err := cuda.Load()
	if err != nil {
		return fmt.Errorf("no GPU can be used: %w\n"+
			"gpumem needs an NVIDIA GPU and a driver for CUDA %s or later. Check that nvidia-smi lists one, and that\n"+
			"neither CUDA_VISIBLE_DEVICES nor a container hides it. With no GPU, try: gpumem doctor --driver sim", err, cuda.FormatVersion(cuda.OldestVersion))
	}
	monitor, err := nvml.Open()
	if err != nil {
		return doctor{driver: driver, noMonitor: err}.examine(con.out)
	}
	return errors.Join(doctor{driver: driver, monitor: monitor}.examine(con.out), monitor.Close())
}

type doctor struct {
	driver    cuda.Driver
	monitor   cuda.Monitor
	noMonitor error // why monitor is nil
}

// examine reports on every device, and fails if any cannot be used.
func (d doctor) examine(w io.Writer) error {
	if err := cuda.CheckVersion(d.driver); err != nil {
		return err
	}
	version, err := d.driver.DriverGetVersion()
	if err != nil {
		return fmt.Errorf("reading the driver's version: %w", err)
	}
	count, err := d.driver.DeviceGetCount()
	switch {
	case err != nil:
		return fmt.Errorf("counting the devices: %w", err)
	case count == 0:
		return errors.New("the driver lists no GPU: check CUDA_VISIBLE_DEVICES")
	}
	var failures []error
	line := func(topic, finding string) {
		_, err := fmt.Fprintf(w, "%-18s%s\n", topic, finding)
		failures = append(failures, err)
	}
	line("driver", "CUDA "+cuda.FormatVersion(version))
	for dev := range cuda.Device(count) {
		for _, check := range []struct {
			topic string
			run   func(cuda.Device) (string, error)
		}{
			{fmt.Sprintf("device %d", dev), d.describe},
			{"  virtual memory", d.virtualMemory},
			{"  NVML", d.usage},
			{"  self-test", d.selfTest},
		} {
			finding, err := check.run(dev)
			if err != nil {
				finding = "FAILED"
				failures = append(failures, fmt.Errorf("device %d: %w", dev, err))
			}
			line(check.topic, finding)
		}
	}
	return errors.Join(failures...)
}

func (d doctor) describe(dev cuda.Device) (string, error) {
	name, nameErr := d.driver.DeviceGetName(dev)
	total, totalErr := d.driver.DeviceTotalMem(dev)
	major, majorErr := d.driver.DeviceGetAttribute(cuda.AttrComputeCapabilityMajor, dev)
	minor, minorErr := d.driver.DeviceGetAttribute(cuda.AttrComputeCapabilityMinor, dev)
	return fmt.Sprintf("%s, %s, compute capability %d.%d", name, report.Size(total), major, minor), errors.Join(nameErr, totalErr, majorErr, minorErr)
}

func (d doctor) virtualMemory(dev cuda.Device) (string, error) {
	supported, err := d.driver.DeviceGetAttribute(cuda.AttrVirtualMemoryManagementSupported, dev)
	if err != nil || supported == 0 {
		return "no: holes are not stitched, graphs share no scratch and pools cannot sleep", err
	}
	granularity, err := d.driver.MemGetAllocationGranularity(dev)
	return "yes, in units of " + report.Size(granularity), err
}

// usage does not fail for NVML's sake, since gpumem works without it.
func (d doctor) usage(dev cuda.Device) (string, error) {
	if d.monitor == nil {
		return fmt.Sprintf("unknown (%v)", d.noMonitor), nil
	}
	uuid, err := d.driver.DeviceGetUUID(dev)
	if err != nil {
		return "", err
	}
	usage, unknown := d.monitor.Usage(uuid)
	if unknown != nil {
		return fmt.Sprintf("unknown (%v)", unknown), nil
	}
	size := func(bytes int64) string {
		if bytes == cuda.UnknownBytes {
			return "an unknown amount"
		}
		return report.Size(bytes)
	}
	finding := size(usage.Used) + " in use"
	for _, p := range usage.Processes {
		finding += fmt.Sprintf("; process %d %q holds %s", p.PID, p.Name, size(p.Bytes))
	}
	if usage.ProcessesUnknown {
		finding += "; NVML would not list every process"
	}
	return finding, nil
}
