package fault_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/fault"
)

func TestRefusalsNameTheArgument(t *testing.T) {
	var none context.Context
	for want, err := range map[string]error{
		"the body is nil":            fault.Require("the body", false),
		"the context is nil":         fault.RequireContext(none),
		"the limit is negative (-1)": fault.NotNegative("the limit", -1),
	} {
		if !errors.Is(err, fault.ErrInvalid) || !strings.HasSuffix(err.Error(), want) {
			t.Errorf("got %v, want an invalid argument: %s", err, want)
		}
	}
	if err := errors.Join(fault.Require("the body", true), fault.RequireContext(t.Context()), fault.NotNegative("the limit", 0)); err != nil {
		t.Error(err)
	}
}
