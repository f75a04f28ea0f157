package trace

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"testing"
)

func TestReadBoundsLiveBuffers(t *testing.T) {
	if testing.Short() {
		t.Skip("reads four million lines")
	}
	var text bytes.Buffer
	for id := range maxLiveBuffers + 1 {
		fmt.Fprintf(&text, "a %d 1 0\n", id)
	}
	if _, err := Read(&text); !errors.Is(err, ErrTooLarge) || !strings.Contains(err.Error(), "4,194,304 buffers live at once") {
		t.Errorf("got %v", err)
	}
}
