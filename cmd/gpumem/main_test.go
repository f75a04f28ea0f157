package main

import (
	"strings"
	"testing"
)

func TestHelpAndVersion(t *testing.T) {
	for start, args := range map[string][]string{"Usage: gpumem": nil, "gpumem ": {"--version"}} {
		var out, complaints strings.Builder
		if status := run(args, &out, &complaints); status != 0 || !strings.HasPrefix(out.String(), start) || complaints.Len() > 0 {
			t.Errorf("%v exits with %d, and prints %q and %q", args, status, &out, &complaints)
		}
	}
}

func TestPythonsCommandsSayWhereToFindThem(t *testing.T) {
	for _, args := range [][]string{{"run", "--report", "run.html", "python", "-u"}, {"build"}} {
		var out, complaints strings.Builder
		if status := run(args, &out, &complaints); status != 1 || !strings.Contains(complaints.String(), "that pip installs") {
			t.Errorf("%v exits with %d, and prints %q", args, status, &complaints)
		}
	}
}
