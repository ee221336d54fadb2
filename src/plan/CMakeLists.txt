bevatron_layer(plan USES config)
