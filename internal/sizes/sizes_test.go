package sizes_test

import (
	"testing"

	"github.com/gpumem/gpumem/internal/sizes"
)

func TestParse(t *testing.T) {
	for text, want := range map[string]int64{"0": 0, "4096": 4096, "16GiB": 16 << 30, "1.5 gib": 3 << 29, "2GB": 2e9} {
		if got, err := sizes.Parse(text); got != want || err != nil {
			t.Errorf("%q gives %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "lots", "-1", "1,5GiB", "9EiB"} {
		if got, err := sizes.Parse(text); err == nil {
			t.Errorf("%q gives %d, want an error", text, got)
		}
	}
}
