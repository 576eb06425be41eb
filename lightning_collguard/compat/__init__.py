"""Every use of a private torch or Lightning name. Where one is missing, the guard does less and says so."""
