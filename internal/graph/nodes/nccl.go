package nodes

import (
	"os"
	"regexp"
	"strings"
)

// GraphRegister is the environment variable that says whether NCCL registers the buffers of a
// captured operation, as it does by default. Between ranks in one process, NCCL then reaches a
// buffer's physical pages through a mapping of its own. If we later put other pages under the
// buffer's address, NCCL would go on using the old ones.
const GraphRegister = "NCCL_GRAPH_REGISTER"

// Registration is the user's choice for GraphRegister.
type Registration uint8

// The choices.
const (
	Unset Registration = iota
	Off
	On
)

// NCCL parses the variable with C's strtoll. These match the values that strtoll reads as a
// number, and as a number other than 0.
var (
	number  = regexp.MustCompile(`^\s*[-+]?[0-9]`)
	nonzero = regexp.MustCompile(`^\s*[-+]?(0[xX]0*[1-9a-fA-F]|0*[1-9])`)
)

// isNCCL reports whether a kernel's name, mangled or not, is one of NCCL's: ncclDevKernel_…
// and its like, or the one that reduces on a single rank.
func isNCCL(name string) bool {
	return strings.Contains(name, "nccl") || strings.Contains(name, "oneRankReduce")
}

// NCCLRegistration reads GraphRegister.
func NCCLRegistration() Registration {
	switch value := os.Getenv(GraphRegister); {
	case !number.MatchString(value): // NCCL keeps its default, or may in another release
		return Unset
	case nonzero.MatchString(value):
		return On
	}
	return Off
}
