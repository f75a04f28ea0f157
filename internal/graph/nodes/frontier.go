package nodes

import (
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// A Frontier is the latest nodes of each stream in a capture. If two frontiers are the same,
// no node was added between them. The zero Frontier means that no capture is known to be open.
type Frontier struct {
	capture uint64
	graph   cuda.Graph
	tips    []cuda.GraphNode
}

// FrontierOf asks the driver for the frontier of a capture's streams. The first stream must be
// the one that began the capture. If the driver fails, FrontierOf returns the zero Frontier.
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
