package pages

import (
	"os"
	"strconv"
)

func Knob(n string, d int64) int64 {
	if v, err := strconv.ParseInt(os.Getenv(n), 10, 64); err == nil {
		return v
	}
	return d
}
