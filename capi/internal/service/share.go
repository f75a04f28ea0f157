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

// A share is the text that lets another process import a buffer: the name of the exporter's socket, a space,
// and a secret token. share_socket.go has the protocol between the two processes.
const (
	socketPrefix = "@gpumem2-" // the number is the protocol's version
	tokenLength  = 16 + 1 + 32
)

// sharing holds the socket on which this process exports buffers, and the buffers that it has imported.
type sharing struct {
	mu       sync.Mutex // no other lock is taken under it
	closed   bool
	listener *net.UnixListener
	secret   string // set with listener
	// imports lists the open imports at each address, shortest first. An address has several if a share was opened
	// twice, or if the exporter reused the address too early.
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
	sh.closed = true // the fields cannot change after this, so the rest needs no lock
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

// token returns the secret by which an importer asks for a buffer: the address and a signature. The signature
// covers this allocation only, so the token is useless for a later buffer at the same address.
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

// redeem returns the buffer that a token names, if the buffer is still live.
func (s *Service) redeem(token []byte) (heap.Buffer, error) {
	address, _, _ := strings.Cut(string(token), ".")
	p, _ := strconv.ParseUint(address, 16, 64) // a malformed address finds no buffer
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
		} else if err != nil { // probably out of file descriptors, which may pass
			time.Sleep(10 * time.Millisecond)
			continue
		}
		// The importer is waiting, so this goroutine answers it at once, and a new goroutine takes over accepting.
		go s.serveImporters(listener)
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

// take removes the shortest import at an address. The caller cannot say which import it means, but the longer
// ones that stay cover all the bytes that may still be in use.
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

// CloseImport waits for the device, and then unmaps the imported buffer's pages, except those that another
// import uses.
func (s *Service) CloseImport(p cuda.DevicePtr) error {
	m, err := s.sharing.take(p)
	if err != nil {
		return err
	}
	if err = m.close(); err != nil { // the import is still mapped, so put it back for the caller to try again
		_ = s.sharing.add(p, m) // if this fails, the allocator's Close unmaps the import
	}
	return err
}

func (m imported) close() error {
	m.device.heap.Device.ExpectUnseenWork() // C does not say which streams use an import
	return m.Close()
}
