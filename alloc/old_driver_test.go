package alloc_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

func TestOpenNamesTheOldestDriver(t *testing.T) {
	_, err := alloc.Open(alloc.Config{Driver: testdevice.Sim(t, sim.Config{Version: 12030}).Driver})
	if !errors.Is(err, cuda.ErrOldDriver) || !strings.Contains(err.Error(), "CUDA 12.3: update it to 12.4") {
		t.Errorf("on 12.3: %v", err)
	}
	a, err := alloc.Open(alloc.Config{Driver: testdevice.Sim(t, sim.Config{Version: 12040}).Driver})
	if err == nil {
		err = a.Close()
	}
	if err != nil {
		t.Errorf("on 12.4: %v", err)
	}
}
