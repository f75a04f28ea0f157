package testdevice

import (
	"runtime"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

// The values of CUlaunchAttributeID.
const (
	attributeOverlap           = 6  // PROGRAMMATIC_STREAM_SERIALIZATION
	attributeProgrammaticEvent = 7  // PROGRAMMATIC_EVENT
	attributeLaunchCompletion  = 12 // LAUNCH_COMPLETION_EVENT
)

// launchAttribute is a CUlaunchAttribute.
type launchAttribute struct {
	id                  uint64
	value               uint64 // an event, or 1 to allow
	_                   int32  // flags
	triggerAtBlockStart int32
	_                   [48]byte
}

// launchConfig is a CUlaunchConfig.
type launchConfig struct {
	shape      cuda.LaunchShape
	stream     cuda.Stream
	attributes *launchAttribute
	count      uint32
}

// SetNextLaunch gives attributes to the next of d's kernels on raw. On a GPU
// they need compute capability 9.0.
func (d *Device) SetNextLaunch(raw cuda.Stream, attributes sim.LaunchAttributes) error {
	if d.Sim != nil {
		return d.Sim.SetNextLaunch(raw, attributes)
	}
	d.gpu.nextLaunch.Store(raw, attributes)
	return nil
}

func launchWith(attributes sim.LaunchAttributes, f cuda.Function, shape cuda.LaunchShape, raw cuda.Stream, args []uint64) error {
	list := make([]launchAttribute, 0, 3)
	if attributes.Overlap {
		list = append(list, launchAttribute{id: attributeOverlap, value: 1})
	}
	if e := attributes.Programmatic; e != 0 {
		list = append(list, launchAttribute{id: attributeProgrammaticEvent, value: uint64(e), triggerAtBlockStart: 1})
	}
	if e := attributes.LaunchCompletion; e != 0 {
		list = append(list, launchAttribute{id: attributeLaunchCompletion, value: uint64(e)})
	}
	for i := range shape.Grid {
		shape.Grid[i], shape.Block[i] = max(shape.Grid[i], 1), max(shape.Block[i], 1)
	}
	config := &launchConfig{shape, raw, &list[:1][0], uint32(len(list))}
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(config.attributes)
	params := make([]*uint64, len(args))
	for i := range args {
		params[i] = &args[i]
		pinner.Pin(params[i])
	}
	return cu("cuLaunchKernelEx", config, f, params, 0)
}
