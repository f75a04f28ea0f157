package trace

import (
	"errors"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

// The second graph's output takes the block of the first's.
const twoAnnounced = `version 2
announce 0 0
a 0 67108864 0
end
f 0
announce 0 0
a 1 67108864 0
end
launch 0 0
destroy 0
close 0
`

func TestAnnouncedGraphsShareTheirPool(t *testing.T) {
	tr := mustRead(t, twoAnnounced)
	if got := textOf(t, tr); got != twoAnnounced {
		t.Errorf("it is written as\n%s", got)
	}
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		if _, pool := replay(t, d, tr, Options{Passes: 1}).PeakReserved(); pool != 64*mib {
			t.Errorf("the pool took %d bytes", pool)
		}
	})
}

// The test device fails a test that leaves a graph in the driver.
func TestAnnouncedGraphsThatCannotBeReplayed(t *testing.T) {
	for wantLine, options := range map[int]Options{3: {Config: alloc.Config{Limit: 32 * mib}}, 9: {Verify: true}} {
		testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
			options.Config.Driver = d.Driver
			_, err := mustRead(t, twoAnnounced).Replay(t.Context(), options)
			if at, ok := errors.AsType[*LineError](err); !ok || at.Line != wantLine {
				t.Errorf("got error %v, want one for line %d", err, wantLine)
			}
		})
	}
}

func TestAPoolTakesOneKindOfCapture(t *testing.T) {
	_, err := Read(strings.NewReader("capture 0 0\nend\nannounce 0 0\nend\n"))
	if want := "line 3: pool 0 has had capture since line 1"; err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got error %v, want %q", err, want)
	}
}
