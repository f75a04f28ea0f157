package core

import (
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/snapshot"
)

// ProcessesOn returns the processes that use a device, or nil unless the monitor knows all of
// them and their sizes.
func ProcessesOn(monitor cuda.Monitor, device cuda.UUID) []snapshot.Process {
	if monitor == nil {
		return nil
	}
	usage, err := monitor.Usage(device)
	if err != nil || usage.ProcessesUnknown {
		return nil
	}
	processes := make([]snapshot.Process, len(usage.Processes))
	for i, p := range usage.Processes {
		if p.Bytes < 0 {
			return nil
		}
		processes[i] = snapshot.Process(p)
	}
	return processes
}
