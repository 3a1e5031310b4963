package scheduler

import podv1 "github.com/vmpool/vmpool/api/pod/v1"

// Resources is an amount of what hosts offer.
type Resources struct {
	MilliCPU    int64
	MemoryBytes int64
	DiskBytes   int64
	Pods        int64
}

// ResourcesOf reads an amount from a message. Nil is nothing.
func ResourcesOf(r *podv1.Resources) Resources {
	return Resources{r.GetMilliCpu(), r.GetMemoryBytes(), r.GetDiskBytes(), r.GetPods()}
}

// Add returns the sum of both amounts.
func (r Resources) Add(o Resources) Resources {
	return Resources{r.MilliCPU + o.MilliCPU, r.MemoryBytes + o.MemoryBytes, r.DiskBytes + o.DiskBytes, r.Pods + o.Pods}
}

// Sub returns r less o, which may be negative.
func (r Resources) Sub(o Resources) Resources {
	return Resources{r.MilliCPU - o.MilliCPU, r.MemoryBytes - o.MemoryBytes, r.DiskBytes - o.DiskBytes, r.Pods - o.Pods}
}

// Lacks names the first resource of which r has less than need. It is empty when need fits.
func (r Resources) Lacks(need Resources) Reason {
	switch {
	case need.MemoryBytes > r.MemoryBytes:
		return NoMemory
	case need.MilliCPU > r.MilliCPU:
		return NoCPU
	case need.DiskBytes > r.DiskBytes:
		return NoDisk
	case need.Pods > r.Pods:
		return TooManyPods
	}
	return ""
}
