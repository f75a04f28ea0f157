package fault

import (
	"context"
	"fmt"
)

// Require refuses an argument that was not given.
func Require(what string, given bool) error {
	if !given {
		return fmt.Errorf("%w: %s is nil", ErrInvalid, what)
	}
	return nil
}

// RequireContext refuses a nil context.
func RequireContext(ctx context.Context) error { return Require("the context", ctx != nil) }

// NotNegative refuses a negative amount.
func NotNegative(what string, amount int64) error {
	if amount < 0 {
		return fmt.Errorf("%w: %s is negative (%d)", ErrInvalid, what, amount)
	}
	return nil
}
