package scope_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/stream/lease"
	"github.com/gpumem/gpumem/internal/stream/scope"
)

// A buffer appends its number to freed.
type buffer struct {
	number int
	freed  *[]int
}

func (b buffer) Identity() buffer { return b }

func (b buffer) Check() error {
	if slices.Contains(*b.freed, b.number) {
		return fault.ErrFreed
	}
	return nil
}

func (b buffer) Free() error {
	err := b.Check()
	if err == nil {
		*b.freed = append(*b.freed, b.number)
	}
	return err
}

func TestScopesFreeWhatTheyDoNotKeep(t *testing.T) {
	const holder, nextHolder = 1, 2
	var stack scope.Stack[buffer]
	var freed []int
	add := func(holder lease.Number, number int) buffer {
		b := buffer{number, &freed}
		stack.Add(holder, b)
		return b
	}
	want := func(when string, numbers ...int) {
		if !slices.Equal(freed, numbers) {
			t.Errorf("%s: freed %v, want %v", when, freed, numbers)
		}
	}
	add(holder, 0)
	err := stack.Run(holder, func(outer *scope.Scope[buffer]) error {
		add(holder, 1)
		add(nextHolder, 2)
		defer want("after the inner scope", 3, 4)
		return stack.Run(holder, func(inner *scope.Scope[buffer]) error {
			early := add(holder, 3)
			add(holder, 4)
			inner.Keep(add(holder, 5))
			outer.Keep(add(holder, 6))
			return errors.Join(early.Free(), errors.ErrUnsupported)
		})
	})
	if !errors.Is(err, errors.ErrUnsupported) || errors.Is(err, fault.ErrFreed) {
		t.Errorf("got %v, want only the body's error", err)
	}
	want("after the outer scope", 3, 4, 1, 5)
}
