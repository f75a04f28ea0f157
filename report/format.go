package report

import (
	"fmt"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
)

// Size formats a number of bytes to three digits, such as 512MiB or 1.25GiB.
func Size(bytes int64) string {
	sign, magnitude := "", uint64(bytes)
	if bytes < 0 {
		sign, magnitude = "-", -magnitude
	}
	number, unit, _ := strings.Cut(humanize.IBytesN(magnitude, 3), " ")
	if strings.Contains(number, ".") {
		number = strings.TrimSuffix(strings.TrimRight(number, "0"), ".")
	}
	return sign + number + unit
}

// signed formats a change in bytes.
func signed(bytes int64) string {
	if bytes > 0 {
		return "+" + Size(bytes)
	}
	return Size(bytes)
}

// about returns the mark that goes before an estimate.
func about(estimated bool) string {
	if estimated {
		return "~"
	}
	return ""
}

func percent(part, whole int64) string {
	return fmt.Sprintf("%.0f%%", 100*float64(part)/float64(max(whole, 1)))
}

func count[N int | int64](n N) string { return humanize.Comma(int64(n)) }

func plural(n int, noun string) string { return count(n) + " " + english.PluralWord(n, noun, "") }

func clock(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.UTC().Format("2006-01-02 15:04:05 MST")
}

func duration(d time.Duration) string {
	if d > 10*time.Millisecond {
		d = d.Round(time.Millisecond)
	}
	return d.String()
}
