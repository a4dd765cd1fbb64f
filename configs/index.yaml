# Any flag of `raydecode index` can stand here, and so can `manifest` and `index`.
backend: auto
hang_timeout: 120
