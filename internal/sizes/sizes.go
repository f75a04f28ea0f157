// Package sizes reads a number of bytes as users write it.
package sizes

import (
	"fmt"
	"math"
	"strings"

	"github.com/dustin/go-humanize"
)

// Parse reads a size such as 512MiB, 1.5GB or 4096.
func Parse(text string) (int64, error) {
	// The parser drops commas, which would make 1,5GiB ten times too much.
	n, err := humanize.ParseBytes(text)
	if err != nil || n > math.MaxInt64 || strings.Contains(text, ",") {
		return 0, fmt.Errorf("%q is not a size, such as 512MiB or 1.5GiB", text)
	}
	return int64(n), nil
}
