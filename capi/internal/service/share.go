//go:build linux

package service

import (
	"cmp"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/share"
)

// A share is the name of the exporter's socket and a secret token, with a space between them.
// share_socket.go has what the two processes say to each other.
const (
	socketPrefix = "@gpumem2-" // the number changes with what they say
	tokenLength  = 16 + 1 + 32
)

// sharing is the exporter's socket and the imports.
type sharing struct {
	mu       sync.Mutex // a leaf
	closed   bool
	listener *net.UnixListener
	secret   string // set with listener
	// imports has several at one address if a share was opened again, or the exporter reused
	// the address too early. The shortest comes first.
	imports map[cuda.DevicePtr][]imported
}

func (sh *sharing) locked(f func() error) error {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	if sh.closed {
		return alloc.ErrClosed
	}
	return f()
}

func (sh *sharing) close() (err error) {
	sh.mu.Lock()
	sh.closed = true // so nothing changes any more
	sh.mu.Unlock()
	if sh.listener != nil {
		err = closeListener(sh.listener)
	}
	for _, here := range sh.imports {
		for _, m := range here {
			err = errors.Join(err, m.close())
		}
	}
	return err
}

// token names one life of a buffer: it is the address, and a signature that no later buffer there has.
func (sh *sharing) token(b heap.Buffer) (token string, err error) {
	err = b.With(func(c *heap.Cache, i blocks.Index) error {
		signature := hmac.New(sha256.New, []byte(sh.secret))
		_, err := fmt.Fprint(signature, b.Heap().Device.Ordinal, c.LifeOf(i), b.Addr())
		token = fmt.Sprintf("%016x.%x", uint64(b.Addr()), signature.Sum(nil)[:16])
		return err
	})
	return token, err
}

// Share returns the text by which another process can import the buffer at p.
func (s *Service) Share(p cuda.DevicePtr) (string, error) {
	b, _, err := s.find(p)
	if err != nil {
		return "", err
	}
	if b.Pool().Plain {
		return "", fmt.Errorf("%w: the buffer is in a plain segment, which has no pages to share; CUDA's own IPC handles work for it", alloc.ErrUnsupported)
	}
	if err := share.Offer(b); err != nil {
		return "", err
	}
	sh := &s.sharing
	err = sh.locked(func() (err error) {
		if sh.listener == nil {
			if sh.listener, err = listen(socketPrefix + rand.Text()); err != nil {
				return fmt.Errorf("gpumem: share a buffer: %w", err)
			}
			sh.secret = rand.Text()
			go s.serveImporters(sh.listener)
		}
		return nil
	})
	if err != nil {
		return "", err
	}
	token, err := sh.token(b)
	return sh.listener.Addr().String() + " " + token, err
}

// redeem returns the buffer of a token.
func (s *Service) redeem(token []byte) (heap.Buffer, error) {
	address, _, _ := strings.Cut(string(token), ".")
	p, _ := strconv.ParseUint(address, 16, 64) // no buffer is at 0
	if b, _, err := s.find(cuda.DevicePtr(p)); err == nil {
		if right, err := s.sharing.token(b); err == nil && hmac.Equal(token, []byte(right)) {
			return b, nil
		}
	}
	return heap.Buffer{}, errors.New("the buffer has been freed")
}

func (s *Service) serveImporters(listener *net.UnixListener) {
	for {
		conn, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil { // out of descriptors, for now
			time.Sleep(10 * time.Millisecond)
			continue
		}
		go s.serveImporters(listener) // the importer is waiting, so it gets the goroutine that is running already
		answer(conn, s.redeem)
		return
	}
}

type imported struct {
	*share.Import
	size   int64
	device *device
}

// OpenImport maps a buffer that another process has shared.
func (s *Service) OpenImport(ordinal cuda.Device, text string) (cuda.DevicePtr, error) {
	socket, token, _ := strings.Cut(text, " ")
	if !strings.HasPrefix(socket, socketPrefix) || len(token) != tokenLength {
		return 0, fmt.Errorf("%w: that is not a share from this release of gpumem", alloc.ErrInvalid)
	}
	exporter, layout, err := ask(socket, token)
	if err != nil {
		return 0, err
	}
	defer exporter.close()
	d, err := s.open(ordinal)
	if err != nil {
		return 0, err
	}
	mapped, err := (*core.Allocator)(d.Allocator).Imports().Open(socket, layout, exporter.fetch)
	if err != nil {
		return 0, err
	}
	p := mapped.Base.Add(layout.Offset)
	if err := s.sharing.add(p, imported{mapped, layout.Size, d}); err != nil {
		return 0, errors.Join(err, mapped.Close())
	}
	return p, nil
}

func (sh *sharing) add(p cuda.DevicePtr, m imported) error {
	return sh.locked(func() error {
		i, _ := slices.BinarySearchFunc(sh.imports[p], m, func(x, y imported) int { return cmp.Compare(x.size, y.size) })
		sh.imports[p] = slices.Insert(sh.imports[p], i, m)
		return nil
	})
}

// take removes the shortest import at an address. Whichever the caller means, those that stay then cover the others.
func (sh *sharing) take(p cuda.DevicePtr) (m imported, err error) {
	err = sh.locked(func() error {
		here := sh.imports[p]
		if len(here) == 0 {
			return fmt.Errorf("%w: no import starts at %#x", alloc.ErrUnknownAddress, p)
		}
		if m, sh.imports[p] = here[0], here[1:]; len(here) == 1 {
			delete(sh.imports, p)
		}
		return nil
	})
	return m, err
}

// CloseImport waits for the device, and unmaps those of an imported buffer's pages that no other import is on.
func (s *Service) CloseImport(p cuda.DevicePtr) error {
	m, err := s.sharing.take(p)
	if err != nil {
		return err
	}
	if err = m.close(); err != nil { // it is still mapped, so the caller can try again
		_ = s.sharing.add(p, m) // or else the allocator's Close unmaps it
	}
	return err
}

func (m imported) close() error {
	m.device.heap.Device.ExpectUnseenWork() // C does not say which streams use an import
	return m.Close()
}
