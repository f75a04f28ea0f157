package graph

import (
	"os"
	"regexp"
)

// By default NCCL registers the buffers of a captured operation, and between
// ranks in one process it then reaches their physical pages through a mapping of
// its own. It would not see a window's pages change, and would write to another
// graph's scratch. It reads this variable once, at its first captured operation.
const graphRegister = "NCCL_GRAPH_REGISTER"

// nonzero matches what C's strtoll, which NCCL uses, reads as other than 0.
var nonzero = regexp.MustCompile(`^\s*[-+]?(0[xX]0*[1-9a-fA-F]|0*[1-9])`)

// pagesMayChange turns that registration off unless the user has chosen, and
// reports whether it is off.
func pagesMayChange() bool {
	if value := os.Getenv(graphRegister); value != "" {
		return !nonzero.MatchString(value)
	}
	return os.Setenv(graphRegister, "0") == nil
}
