# Any other argument of Lightning's Trainer may be added, as in +trainer.max_time=00:00:05:00.
accelerator: cpu
devices: 1
threads: 1
callbacks: ${callbacks}
