package nodes

import (
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// A Frontier is the latest nodes of a capture's streams. While it stays the same, those
// streams have added no node. The zero Frontier is that of no open capture.
type Frontier struct {
	capture uint64
	graph   cuda.Graph
	tips    []cuda.GraphNode
}

// FrontierOf asks the driver about a capture's streams, of which the first began it. If
// the driver does not answer, it returns the zero Frontier.
func FrontierOf(d *timeline.Device, capturing []cuda.Stream) (f Frontier) {
	err := d.Do(func() error {
		for i, s := range capturing {
			info, err := d.Driver.StreamGetCaptureInfo(s, nil)
			if err != nil || i == 0 && info.Status != cuda.CaptureActive {
				return err
			}
			if i == 0 {
				f.capture, f.graph = info.ID, info.Graph
			}
			if info.ID == f.capture {
				f.tips = append(f.tips, info.Dependencies...)
			}
		}
		return nil
	})
	if err != nil {
		return Frontier{}
	}
	return f
}

// Open reports whether f is of a capture that is open and unbroken.
func (f Frontier) Open() bool { return f.graph != 0 }

// Same reports whether both are the same point of one open capture.
func (f Frontier) Same(other Frontier) bool {
	return f.Open() && f.capture == other.capture && f.graph == other.graph && slices.Equal(f.tips, other.tips)
}
